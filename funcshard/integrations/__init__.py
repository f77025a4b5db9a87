"""Other libraries' trainers, on funcshard. `import funcshard` loads none of these."""
