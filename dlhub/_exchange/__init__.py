"""Taking arrays to a consumer: targets, containers, the plan, staging and `convert`."""
