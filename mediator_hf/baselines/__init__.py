"""The methods that Mediator is compared with. Each file has `build(job, report)`."""
