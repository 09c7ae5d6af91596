"""Each module measures one part beside its peers, in the same run: python -m benchmarks.diff"""
