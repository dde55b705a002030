"""Adapters that let training frameworks step a DistributedOptimizer.

Import ``shardstep.integrations.transformers``, ``.accelerate`` or ``.lightning``. Each imports its
framework, and nothing else in Shardstep does.
"""
