"""Choosing tokens: the sampler, drafters, token trees and the walk."""
