"""Copies and compares state dicts."""

import copy

import torch


def snapshot(constraint):
    return copy.deepcopy(constraint.state_dict())


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
