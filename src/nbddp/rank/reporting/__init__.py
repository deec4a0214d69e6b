"""What a rank sends to the supervisor: output, metrics, vitals and failures."""
