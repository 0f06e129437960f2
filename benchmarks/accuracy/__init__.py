"""What does the default gain, and where does it do harm?"""
