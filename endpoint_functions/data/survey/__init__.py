"""What a site says about its data before round 1, and the schema that the sites agree."""
