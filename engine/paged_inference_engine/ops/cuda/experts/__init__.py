"""The mixture of experts (MoE): routing rows to experts, and the products with their weights."""
