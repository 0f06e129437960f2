"""What does it cost, in time and in memory?"""
