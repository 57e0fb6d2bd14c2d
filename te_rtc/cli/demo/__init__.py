"""te-rtc demo. model.py and precision.py show the array API at work; the rest runs them."""
