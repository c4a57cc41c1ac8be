"""The core: it repairs the loss, all-reduces one verdict, and takes the step or skips it. It imports no feature.

Start reading at guarded_step.py.
"""
