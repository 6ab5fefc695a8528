"""The analytic classifier: features that need no data, sums over them, and a readout.

A sample passes through `features`, and is added to the `sums` of its class. When an answer is
wanted, the `solver` whitens the classes' means for each of the `heads`. The `readout` joins those
into probabilities, and `novelty` tells how strange a sample is. `model.Model` holds all of that.
"""
