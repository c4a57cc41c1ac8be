"""Mixture-of-experts support: the known routers, their loss terms, their monitor and their balancer."""
