from optica.cli.console import print_table, show_progress_bar
from optica.utils.progress import ignore_progress


def test_print_table_aligns_columns_without_markup(capsys):
    print_table("Title", ["name", "count"], [["[red]a", "1"], ["b", "1,000,000"]], ["note"])
    title, header, _rule, *remaining_lines = capsys.readouterr().out.splitlines()
    assert title == "Title"
    assert header == "name         count"
    assert remaining_lines == ["[red]a           1", "b        1,000,000", "note", ""]


def test_print_table_without_header_keeps_long_row_on_one_line(capsys):
    print_table(None, None, [["a", "x" * 500], ["b", "y"]], left_aligned_columns=2)
    assert capsys.readouterr().out.splitlines() == ["a   " + "x" * 500, "b   y", ""]


def test_hidden_progress_prints_nothing(capsys):
    for open_progress in (show_progress_bar, ignore_progress):
        with open_progress("Training", total=9, visible=False, completed=4) as advance:
            advance("loss 1", by=2)
    captured = capsys.readouterr()
    assert (captured.out + captured.err).strip() == ""
