"""Search-QA, as in Search-R1 and SDAR: questions, retrievers, scoring and invented facts."""
