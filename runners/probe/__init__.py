"""Records what a training process does. It judges nothing and changes no result.

This package is copied into the data folder and loaded under a private name, so it uses relative
imports only, and needs nothing but Python 3.9 and, once the job imports it, torch 2.1.
"""
