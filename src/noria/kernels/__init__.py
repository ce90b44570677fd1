"""Arithmetic on quantised weights: two back ends behind one interface."""
