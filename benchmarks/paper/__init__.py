"""Do the paper's results reproduce?"""
