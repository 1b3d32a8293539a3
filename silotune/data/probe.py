"""Made-up public text, for learning facts about a model without touching anyone's data."""

PROBE_TEXTS = (
    "I have not slept well since the move, and I keep wondering whether I made the right choice.",
    "The patient reports a dry cough for three days. No fever. Advised fluids and rest.",
    "My sister called last night and we talked for an hour about our parents and the old house.",
    "The committee will meet on Thursday to review the budget for the coming year.",
    "It was a lovely afternoon, and everyone seemed to enjoy the food and the music.",
    "Blood pressure is stable on the current dose; repeat the tests in six weeks.",
    "Honestly I don't know what to do any more. Nothing that I try seems to make a difference.",
    "The film is too long and the ending makes no sense, although the acting is fine.",
    "Could you tell me how to get to the station from here? I think I took a wrong turn.",
    "She slipped on the stairs at work and has had pain in her left knee ever since.",
    "We finally paid off the loan this month, which is a huge relief for the whole family.",
    "Water boils at a lower temperature at high altitude because the air pressure is lower.",
    "He said he would be back by six, but it's nearly ten now and I am starting to worry.",
    "Thanks so much for your help yesterday, I really appreciate it!",
    "The study found no clear difference between the two groups after one year of treatment.",
    "I started a new job in spring. The people are friendly, but the hours are hard on me.",
)
