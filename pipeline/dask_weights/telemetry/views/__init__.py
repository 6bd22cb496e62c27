"""What shows the records: the dashboard page, the report, the notebook and Prometheus."""
