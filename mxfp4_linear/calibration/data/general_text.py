"""A short, varied text, written for this package, on which calibration is checked against RTN."""

GENERAL_TEXT = """\
The ferry left at six, an hour before sunrise, and Marta stood at the rail with her coat \
buttoned to the chin. "You could still change your mind," her brother had said on the quay. She \
had laughed, because they both knew that the house was sold and the keys were already with the \
notary.

Glaciers form where more snow falls in winter than melts in summer. Over decades the lower \
layers are pressed into ice, which begins to flow downhill under its own weight, typically by 10 \
to 300 metres a year. The rock that it carries scours valleys into a characteristic U shape.

The central bank held interest rates at 4.25% on Thursday, citing slower wage growth, but three \
of the nine committee members voted for a cut. Shares in housebuilders rose, while the currency \
fell to its lowest level since March.

Question: A train covers 180 km in two and a half hours. What is its average speed?
Answer: Divide the distance by the time: 180 / 2.5 = 72, so the speed is 72 km/h.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2

To make the soup, soften two onions in butter, add the lentils and a litre of stock, and simmer \
for twenty minutes. Season with salt, cumin and a squeeze of lemon. It keeps for three days in \
the fridge.

The tenant shall give the landlord written notice of any defect within fourteen days of \
discovering it, and shall not withhold rent unless a court has so ordered.

La bibliothèque est fermée le lundi, mais on peut rendre les livres dans la boîte \
près de l'entrée. Am Wochenende fahren die Busse nur jede Stunde. Mañana vamos a \
visitar a mis abuelos en el pueblo. 今天天气很好。我们一起去公园散步吧。

Historians still disagree about why the empire declined. Some blame plague and a cooling \
climate, others the cost of defending a long frontier; most now doubt that any single cause is \
enough.
"""
