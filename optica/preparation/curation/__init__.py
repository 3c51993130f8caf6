"""Dataset curation: frame metrics, shot segmentation, filtering and deduplication."""
