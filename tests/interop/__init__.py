"""Tests of the array kinds."""
