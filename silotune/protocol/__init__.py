"""What passes between the server and the sites: messages, enrolment, cohorts and masked updates."""
