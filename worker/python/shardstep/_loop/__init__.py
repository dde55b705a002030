"""What is behind ``Job.slots()`` and ``Job.loader()``."""
