"""Does a run under one strategy compute what a run under another does?"""
