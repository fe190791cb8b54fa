"""Find the mix of experts that answers a topic best, and keep it if it clearly wins.

`tune.py` is the verb. For each task of `task.py`, `search.py` finds finalists on one part of the
rows, with the gradient steps of `learning.py`. `judging.py` compares them with the topic as it was
on the other part, by the rule in `verdict.py`. `measuring.py` runs the model for all of them.
"""
