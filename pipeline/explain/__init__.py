"""Answers, for people, why something is pending."""
