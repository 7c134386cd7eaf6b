"""Asynchronous jobs: two stores persist their items, `handlers` process them, and `workflows` schedules them."""
