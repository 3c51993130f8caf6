"""Multi-process support: process groups, FSDP2 sharding and coordinated shutdown."""
