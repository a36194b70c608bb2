"""How a round is decided: the draw of tasks, each entry's score, the winner, and the last winner's retest."""
