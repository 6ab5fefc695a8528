"""The classifiers of texts, photos and sounds. Each is a front end before the analytic model.

For `text` and `images` that is a pretrained `encoder`, which is found on the `hub` and held to a
`pin`. `encoding` has the calls that those two share. For `sound` it is a `cepstrum`.
"""
