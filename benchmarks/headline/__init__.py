"""The headline table: every speed target, measured in ten minutes of one GPU.

__main__.py       the command, `python -m benchmarks.headline`
plan.py           the jobs, in order of priority
scheduler.py      their processes, the GPU lock and the raw report
worker.py         the entry point of a job's process
inputs.py         the pipelines and the dataset that the jobs load
measurements.py   what the jobs time, apart from training.py
tables.py         the tables of docs/performance.md, from a raw report
"""
