"""What runs a job or runs inside one. Imports nothing from the rest of tracker."""
