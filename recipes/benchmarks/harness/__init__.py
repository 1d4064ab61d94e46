"""What the benchmark commands share: data, attack settings, training, and a resumable cache."""
