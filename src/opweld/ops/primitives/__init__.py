"""The ops that back ends run. Every other op decomposes into these."""
