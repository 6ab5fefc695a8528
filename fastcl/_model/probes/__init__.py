"""What is learned by trying the user's model or loss."""
