"""What the evidence shows. Facts name no cause and no framework."""
