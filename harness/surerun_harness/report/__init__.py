"""What a person reads: `failures` and `steps` explain a trial, and `terminal`, `page` and `junit` show a run."""
