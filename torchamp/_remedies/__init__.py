"""What makes a paper's step work at a finite size. Each remedy wraps a step of any family."""
