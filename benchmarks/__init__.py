"""Speed and memory against other trainers. docs/performance.md has the method and figures."""
