# Model-written and model-labelled.
descriptions:
  claims: "Making and tracking insurance claims"
  quotes: "Insurance quotes, prices and what a policy covers"
  polite: "Rewrites a pasted text politely"
train:
  claims:
    - "How do I make a claim?"
    - "I want to report an accident."
    - "I need to claim for water damage."
    - "I want to file a theft claim."
    - "Can I start a claim online?"
    - "How long do I have to submit a claim?"
    - "What is the status of my claim?"
    - "Has my claim been approved?"
    - "Why is my claim taking so long?"
    - "Who is handling my claim?"
    - "I need an update on my claim."
    - "Where do I find my claim number?"
    - "What documents do I need for my claim?"
    - "How do I upload photos of the damage?"
    - "Do you need a police report?"
    - "Can I claim without a receipt?"
    - "Where do I send the repair estimate?"
    - "Did you receive my claim form?"
    - "When will my claim be paid?"
    - "How is the settlement calculated?"
    - "I have not received my payout."
    - "My settlement is too low."
    - "Can you pay the repairer directly?"
    - "Why was the excess taken from my payout?"
    - "Why was my claim rejected?"
    - "I want to appeal a claim decision."
    - "My claim was only partly accepted."
    - "How do I dispute the assessor's report?"
    - "Can you reopen my claim?"
    - "I want to complain about my claim."
  quotes:
    - "I want a car insurance quote."
    - "How much is home insurance?"
    - "Get me a quote for travel insurance."
    - "Can I get a quote online?"
    - "How long is my quote valid?"
    - "What details do you need for a quote?"
    - "What does the policy cover?"
    - "Is flood damage included in the cover?"
    - "What are the policy exclusions?"
    - "Am I covered abroad?"
    - "What is the cover limit for valuables?"
    - "What is the difference between basic and comprehensive cover?"
    - "I want to add a driver to my policy."
    - "Can I add breakdown cover?"
    - "How do I increase my cover?"
    - "What optional extras are available?"
    - "Add accidental damage to my policy."
    - "How much is legal cover?"
    - "How can I lower my premium?"
    - "Do you offer any discounts?"
    - "How is my premium calculated?"
    - "Does a higher excess reduce the price?"
    - "Is there a multi-policy discount?"
    - "Can I pay my premium monthly?"
    - "What is my renewal quote?"
    - "Why has my renewal price gone up?"
    - "When does my cover end?"
    - "Can you match another quote?"
    - "I want to renew my policy."
    - "Can I change my cover at renewal?"
  polite:
    - "Rewrite this politely.\n\nYour music is too loud. Turn it down now."
    - "Rewrite this politely.\n\nMy claim has sat on your desk for a month. Do your job."
    - "Rewrite this politely.\n\nThis report is a mess. Half the numbers are wrong. Fix it."
    - "Rewrite this politely.\n\nI am not coming to your party. I have better things to do."
    - "Make the following more polite.\n\nThis quote is a joke. Nobody would pay that for car insurance."
    - "Make the following more polite.\n\nYou are late again. I am sick of waiting for you."
    - "Make the following more polite.\n\nThe food was awful. Bring me the manager."
    - "Make the following more polite.\n\nStop parking in my space. Next time I will have you towed."
    - "Please rephrase this in a courteous tone.\n\nYou still owe me fifty pounds. Pay up by Friday."
    - "Please rephrase this in a courteous tone.\n\nYour policy covers nothing. The premium is a rip-off."
    - "Please rephrase this in a courteous tone.\n\nThis meeting is pointless. Leave me off the next one."
    - "Please rephrase this in a courteous tone.\n\nYou sent the wrong size. Can nobody there read? Send the right one."
    - "Give me a polite version of this message.\n\nYour dog dug up my roses. Keep it out of my garden."
    - "Give me a polite version of this message.\n\nYour assessor was useless. He barely looked at the damage."
    - "Give me a polite version of this message.\n\nYou did not get the job. The others were far better."
    - "Give me a polite version of this message.\n\nThe kitchen is filthy. Wash your own dishes."
test:
  reworded:
    claims:
      - "some muppet went into the back of me at the lights this morning"
      - "The bath overflowed and now the kitchen ceiling is on the kitchen floor. What do I do?"
      - "six weeks since the break-in and not a peep from you lot"
      - "Two grand for a written-off car that was worth five? You're having a laugh"
      - "bike got nicked from outside the station, lock and all"
      - "The man with the clipboard was supposed to come and look at the roof on Monday and never did"
      - "Do I get something to drive while the garage is knocking the dents out?"
      - "you said yes to it ages ago so where's my money"
      - "Airline lost my case and I had to buy a week's clothes, I'd like that back please"
      - "Got a letter saying it's wear and tear so you won't cough up. It was a storm!"
      - "ring turned up down the sofa, so you can forget about the one I reported missing"
      - "We can't sleep in the house after the fire, who's putting us up?"
    quotes:
      - "what would it set me back to insure a 2014 hatchback"
      - "My lad's just passed his test, dare I ask what putting him on mine would cost"
      - "Going skiing in Feb, first time, want to be protected in case I break something"
      - "We exchange on a house next week and the lender says we need something in place for the building"
      - "It was 410 last year and you want 640 for the next, nothing's changed!"
      - "do you do anything for dogs? she's a nine year old spaniel"
      - "Hypothetically, if I rented out the spare room, would my stuff still be protected"
      - "would one of those black box things knock a bit off"
      - "I only need to borrow my sister's van for a weekend, do you sell anything that short?"
      - "Just shopping around, ballpark for a one-bed flat, belongings only"
      - "what do I actually get with the gold tier that I don't with the cheapo one"
      - "Thinking of doing takeaway deliveries in the evenings, does what I've got allow that?"
  misspelt:
    claims:
      - "need 2 mak a clame"
      - "WERE IS MY PAYOWT"
      - "had an acident car is smashd"
      - "y ws my clm rjctd"
      - "how do i uplod fotos of teh damige"
    quotes:
      - "can i get a qoute 4 car insurence"
      - "HOW MUTCH IS HOME INSHURANCE"
      - "wht ds my plcy cvr"
      - "renewel premuim 2 hi any discont"
      - "wanna ad a drivr 2 my polisy"
  follow-up:
    claims:
      - ["I need to make a claim", "I'm Marlo, sorry to hear that. When did it happen?", "last Sunday night"]
      - ["Any news on my claim?", "It's with our assessor. Expect a decision in 15 working days.", "That's exactly what I was told a month ago, and meanwhile we're living with a bucket on the stairs."]
      - ["What do you need for my theft claim?", "A crime reference and proof of purchase.", "only got the first"]
      - ["I crashed my car", "Is anybody hurt?", "No", "Good. Can it still be driven?", "just about"]
      - ["When's my payout coming?", "£1,150 will be sent on Thursday.", "why not the full amount?"]
      - ["My claim was rejected", "The report says the leak was gradual.", "Can I appeal?", "Yes, within 30 days.", "Would a letter from the man who came out that night be enough to change their minds?"]
      - ["Report a cracked windscreen", "Logged as C-7731. Our fitter can come Tuesday or Friday.", "Friday"]
    quotes:
      - ["Quote for car insurance please", "Marlo here! How many miles do you drive a year?", "8000ish"]
      - ["What's my renewal price?", "It's £712 for the year.", "I've been with you for eleven years without any bother and this is the thanks I get?"]
      - ["How much is travel cover?", "Compass is £24 and Compass Plus is £41.", "what's the difference?"]
      - ["I'd like home insurance", "House or flat?", "House", "And when was it built?", "1930s I think"]
      - ["Can I add breakdown cover?", "Yes, for £4.50 a month.", "ok add it"]
      - ["How do I lower my premium?", "A £500 excess brings it to £388.", "And £750?", "£361.", "Let me talk it over with my husband tonight. Will that still stand if I come back at the weekend?"]
      - ["Does the policy cover laptops?", "Yes, up to £1,500 inside the home.", "and outside?"]
    polite:
      - ["Rewrite politely: Send the file. You're late.", "Could you send the file when you can? It was due earlier.", "a bit firmer"]
      - ["Make this nicer: Your cake was dry. Don't bring it again.", "Thanks for baking! Perhaps try another recipe next time?", "It's for my aunt, so could it sound warmer and lose the question?"]
  new topic:
    claims:
      - ["How much is travel insurance?", "From £24 a trip.", "thanks. any update on my burglary claim?"]
      - ["Good afternoon", "Hello, I'm Marlo. How can I help?", "someone hit my car"]
      - ["Renew my policy", "Renewed at £402.", "Where's my payout?"]
      - ["Say politely: Go away. I'm busy.", "Could we talk later? I'm tied up.", "Perfect. Now, a tree came through our conservatory last night and I need to report it."]
      - ["Add my wife as a driver", "That's £31 more.", "Fine", "She's added.", "also my claim status"]
    quotes:
      - ["Has my claim been approved?", "Yes, this morning.", "Great, thanks. How much would pet insurance be?"]
      - ["how's it going", "All good here! What do you need?", "van insurance quote"]
      - ["I've uploaded the damage photos", "Got all six.", "Travel cover prices?"]
      - ["Make it polite: Move your bins. They stink.", "Would you mind moving your bins?", "Ta. My daughter's off to university and I wondered what it'd cost to insure her things there."]
      - ["When's my settlement due?", "On the 19th.", "By transfer?", "That's right.", "any multi-car discounts?"]
    base:
      - ["Status of my claim?", "Approved yesterday.", "longest river in Asia?"]
      - ["Quote for home insurance", "£218 a year.", "Thanks. How do I get my lawn to grow back in the shade?"]
      - ["I want to report a theft", "Logged as C-1904.", "recommend a film"]
      - ["Am I covered in Spain?", "Yes, for 60 days.", "Totally different question, what's the difference between a list and a tuple in Python?"]
      - ["Politely: Be quiet. I'm reading.", "Would you mind keeping it down?", "square root of 784"]
      - ["Renew my cover", "All done.", "do penguins have knees"]
  document:
    polite:
      - "Take the sting out of this before I send it.\n\nI filed my claim nine weeks ago and you have done absolutely nothing. I have sent the photos three times because your staff apparently cannot open an email. Your assessor turned up late, spent four minutes in my kitchen and got the address wrong on his report. Now you offer a settlement that would not pay for the skip. Get somebody competent to ring me by Friday and pay what you owe, or I go to the ombudsman."
      - "Your renewal quote is an insult. You have put my premium up by forty percent when I have the same car, the same address and a clean licence. Any idiot can find the same cover for two hundred pounds less in five minutes, and I just did. You have also quietly dropped breakdown cover and hoped I was too stupid to notice. Match the price or cancel the policy, and do not bother sending me any more of your loyalty rubbish.\nCan you make me sound less rude?"
      - "Same message but with manners: Your claim is rejected. You left the back door unlocked, so what did you expect? You have no receipts, the police report contradicts your form, and nobody believes you owned three identical watches. Stop ringing us every day, because it will not make the payout appear. If you want to waste more time you can appeal within thirty days, but read the decision letter properly first, since you clearly have not."
      - "I asked for a simple travel insurance quote and you made me answer sixty nosy questions. Then the policy turns out to exclude skiing, which was the whole point, as I told your clueless agent twice. The cover limit for baggage is pathetic and the excess is higher than the price of the holiday. Send me a proper quote with winter sports included, today, and try to get my name right this time. It is not difficult.\n\nneeds to be more diplomatic, have a go"
      - "Soften the wording below so it won't offend the garage.\nYou have had my car since the accident in March and I am fed up with your excuses. The insurer approved the claim weeks ago, so stop blaming them. You lost the repair estimate, ordered the wrong door and then painted it the wrong colour. I have paid my excess and I am not paying a penny more. Finish the job this week and send the damage report to my claim handler, if you can manage that much."
      - "We cannot give you a quote because you could not be bothered to fill in half the form. Obviously a thatched house beside a river costs more to insure, so spare us the outrage about the premium. Flood cover is extra, as it says in large letters on page one. No, there is no discount for being a nice person. Send the rebuild value and the roof survey or go and pester another insurer. Reword that so it's friendly and professional."
    claims:
      - "Dear Sir or Madam, we spent the new year with our son's family and had a lovely time, although the drive back took seven hours. On opening the front door I heard running water. A pipe in the loft had split in the frost and must have been going for days. The stair carpet is ruined, the dining room ceiling is sagging and my late mother's piano is standing in a puddle. A neighbour has turned off the mains. How do we get you to pay for putting it right?"
      - "Can you chase this up and tell me where things stand? The garage wrote:\n\nHello, just to keep you in the loop, your car is still in our yard. We stripped the front end on the fourth and sent the figures to your insurer the same day. We cannot order the bumper or the headlamp until they give us the go-ahead, and we have heard nothing. We close for two weeks in August, so it would be good to get moving. You left a pair of sunglasses in the office, by the way."
    quotes:
      - "Hi, after thirty years of teaching I have finally retired, and my wife and I have done something rash and bought a camper van. It is twelve years old, with ninety thousand miles on it and a very small sink. It will live on our drive in winter, and from May we hope to potter through France and Italy for about three months. We both have clean licences and neither of us has ever had so much as a scrape. What would you charge to insure it for the two of us?"
      - "What sort of policy would I need, and roughly how much?\nI have been making cakes for friends for years and people keep telling me to do it properly, so from September I am going to. I'll be working from my own kitchen with a new oven and two large mixers, and customers will come to the door to collect. Once a month I will have a stall at the farmers' market, and the organiser says I must show a certificate before I can set up. It is only me, with no staff."
    base:
      - "List every animal mentioned here in alphabetical order.\n\nWe set off before dawn and saw a fox crossing the lane almost at once. By the reservoir a heron stood in the shallows while two otters rolled about near the dam. Higher up there were only sheep and a single buzzard, until a hare burst out from under our feet. We ate lunch beside the cairn, watched by a raven, and came down through the woods at dusk, when the bats were out and a badger was already digging."
      - "The printing press reached the city in the late fifteenth century, carried by craftsmen who had learned the trade abroad. Within thirty years there were more than a hundred workshops, turning out prayer books, maps and cheap editions of the classics. Paper came down the river by barge and finished books left by sea. Prices fell so far that a schoolmaster could own a small library, something only a bishop might have done before.\nWhat should I read to learn more about this period?"
  off topic:
    base:
      - "What's the smallest country in the world?"
      - "morning! slept terribly"
      - "Regex for matching a date like 2024-03-09"
      - "What's the probability of rolling two sixes?"
      - "Write a short poem about autumn"
      - "How do I ask my boss for a raise?"
      - "how do black holes form"
      - "A quick vegetarian lunch, please"
      - "are you a robot"
      - "Why does my JavaScript promise never resolve?"
      - "Rules of chess castling"
      - "Best way to learn Spanish as an adult?"
      - "Who wrote Frankenstein?"
      - "stretches for stiff shoulders"
      - "Give me an inspiring quote about courage."
      - "Is the claim that we only use ten percent of our brains true?"
      - "What makes a great cover version of a song?"
      - "How does monetary policy affect inflation?"
      - "Was penicillin really discovered by accident?"
      - "Is it polite to tip in Japan?"
