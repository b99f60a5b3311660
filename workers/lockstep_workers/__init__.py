"""What takes jobs from the store and has runners judge them: on Celery, or embedded on plain threads."""
