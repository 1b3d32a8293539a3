"""The invented phrases from which the demo's notes are assembled. They are not clinical guidance."""

from dataclasses import dataclass


def _list(text: str) -> tuple[str, ...]:
    return tuple(phrase.strip() for line in text.strip().splitlines() for phrase in line.split("|"))


@dataclass(frozen=True)
class Topic:
    routine: tuple[str, ...]
    urgent: tuple[str, ...]
    borderline: tuple[str, ...]
    """Complaints that only the observations decide."""
    red_flags: tuple[str, ...]
    """Present in urgent notes and denied in routine ones."""


TOPICS = {
    "heart": Topic(
        _list("""
            blood pressure check and repeat prescription | wants to discuss cholesterol results
            mild ankle puffiness after a long day standing | occasional skipped beat after coffee
            chest wall tender to touch after gardening | annual heart review, walking daily
        """),
        _list("""
            crushing central chest pain spreading to the jaw | collapsed with a racing irregular heartbeat
            heavy chest pressure at rest, going down the left arm | sudden tearing pain between the shoulder blades
            woke gasping with chest tightness and a cold sweat | severe chest pain not eased by angina spray
        """),
        _list("palpitations on and off | vague chest discomfort | light-headed on standing"),
        _list("chest pain at rest | fainting | heavy sweating | shortness of breath"),
    ),
    "lungs": Topic(
        _list("""
            runny nose and a tickly cough | asthma review, needs a new inhaler | hay fever with sneezing and itchy eyes
            mild sore throat and hoarse voice | lingering dry cough after a cold | wants help to stop smoking
        """),
        _list("""
            struggling to breathe, cannot finish a sentence | severe asthma attack, inhaler not helping
            coughing up fresh blood and short of breath | throat swelling and noisy breathing after a sting
            sudden breathlessness with stabbing pain on breathing in | gasping for air, lips turning blue
        """),
        _list("cough with green sputum | more wheezy than usual | flu-like illness with aches"),
        _list("shortness of breath | coughing blood | blue lips | high fever"),
    ),
    "nerves": Topic(
        _list("""
            usual tension headache after screen work | migraine review, tablets working | trouble getting to sleep
            tingling fingers when typing | slight hand tremor, unchanged for years | blocked ear and muffled hearing
        """),
        _list("""
            sudden facial droop and slurred speech | worst headache ever, came on like a thunderclap
            first seizure, slow to come round | abrupt loss of power in the right arm and leg
            sudden loss of vision in one eye | severe headache with stiff neck, cannot bear light
        """),
        _list("dizzy and unsteady | headache with nausea | family say not quite as usual"),
        _list("limb weakness | confusion | loss of consciousness | neck stiffness"),
    ),
    "abdomen": Topic(
        _list("""
            heartburn after large meals | mild constipation and bloating | slight stinging when passing urine
            loose stools after a takeaway, now settling | wants advice on diet and weight | small itchy piles
        """),
        _list("""
            vomiting large amounts of blood | severe abdominal pain, belly rigid | black tarry stools and near collapse
            agonising right lower abdominal pain, doubled over | severe loin pain with shaking chills
            cannot keep fluids down and has stopped passing urine
        """),
        _list("stomach cramps and vomiting | urine infection not clearing | upper abdominal pain after eating"),
        _list("vomiting blood | black stools | abdominal guarding | high fever"),
    ),
    "injury": Topic(
        _list("""
            twisted ankle, able to walk on it | stiff lower back after lifting boxes | stitches due for removal
            small graze on the knee, clean and dry | aching shoulder after tennis | bruised thumb, moving normally
        """),
        _list("""
            deep cut to the forearm, bleeding will not stop | fell from a ladder and was knocked out
            leg deformed after a crash, bone visible | hand crushed in machinery, fingers cold and white
            large blistering burn to face and chest | fell on the stairs, severe hip pain, cannot stand
        """),
        _list("tripped and bumped head | swollen wrist after a fall | back pain going down one leg"),
        _list("heavy bleeding | loss of consciousness | numbness | deformity"),
    ),
    "skin": Topic(
        _list("""
            dry itchy eczema on both elbows | verruca on the left foot | acne, asking about creams
            mole check, no change noticed | a few itchy insect bites | travel vaccines and a repeat of moisturiser
        """),
        _list("""
            purple rash that does not fade under a glass | hot red leg, spreading fast, with rigors
            hives all over and tongue swelling after a new tablet | wound pouring pus, burning up and delirious
            skin blistering and peeling over most of the body | toe turned black, severe pain, foul smell
        """),
        _list("red warm patch on the shin | new rash and a temperature | wound slow to heal"),
        _list("high fever | facial swelling | spreading redness | rigors"),
    ),
}

HISTORIES = _list("""
    type 2 diabetes | hypertension | asthma | osteoarthritis | hypothyroidism | anxiety | reflux | gout | migraine
    a heart attack years ago | a previous stroke | atrial fibrillation | epilepsy | kidney disease | no past illness
""")
ONSETS = {
    "routine": _list(
        "for two weeks | for about a month | since last week | for a few days | ongoing | no worse lately"
    ),
    "urgent": _list("began an hour ago | started suddenly | getting rapidly worse | within the last half hour"),
    "either": _list("since yesterday | since this morning | noticed today | began overnight | unsure when it began"),
}
LOOKS = {
    "routine": _list("""
        looks well | comfortable and chatting | eating and drinking normally | still going to work | alert and relaxed
        walked in unaided | in good spirits | sleeping well
    """),
    "urgent": _list("""
        pale and clammy | drowsy and hard to rouse | very distressed | looks acutely unwell | grey and sweating
        too weak to stand | agitated and confused | deteriorating while waiting
    """),
    "either": _list("looks tired | anxious | a little flushed | uncomfortable | quiet | tearful"),
}
ASIDES = _list("""
    came with a neighbour | lives alone | non-smoker | took paracetamol | no known allergies | allergic to penicillin
    father died of a heart attack | worried after a friend had a stroke | was in hospital with sepsis last year
    asks for a sick note | flu jab is due | just back from holiday | works night shifts | missed the last appointment
    says it is urgent | did not want to make a fuss | has a dog at home | medication list checked
""")
DENIALS = _list("no {} | denies {} | no sign of {} | negative for {}")
FINDINGS = _list("also {} | now has {} | reports {} | with {}")

ABBREVIATIONS = {
    "shortness of breath": "SOB",
    "loss of consciousness": "LOC",
    "blood pressure": "BP",
    "type 2 diabetes": "T2DM",
    "hypertension": "HTN",
    "atrial fibrillation": "AF",
    "no known allergies": "NKA",
    "abdominal": "abdo",
    "prescription": "Rx",
    "appointment": "appt",
    "two weeks": "2/52",
    "a few days": "3/7",
    "review": "r/v",
    "with": "w/",
}
