"""The gated activation between two projections."""
