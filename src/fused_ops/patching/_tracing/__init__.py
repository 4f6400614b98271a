"""Turns a method into steps and guards, and those back into a method. It knows no pattern."""
