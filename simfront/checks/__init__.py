"""The validator: rules for the inputs and outputs of SimAI, repairs, and the guard around a run."""
