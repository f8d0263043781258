"""Works out which values must be equal between ranks, and notices when they stop being so."""
