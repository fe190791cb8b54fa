# Model-written and model-labelled.
descriptions:
  appointments: "Booking, moving and cancelling appointments at the clinic"
  prescriptions: "Prescription refills, collection and charges"
  french: "Translates a pasted text into French"
train:
  appointments:
    - "I want to book an appointment."
    - "How do I schedule a visit?"
    - "Can I see a doctor this week?"
    - "Book me an appointment with the nurse."
    - "What is the next available appointment?"
    - "I need to book a check-up."
    - "I need to reschedule my appointment."
    - "Can I change my appointment time?"
    - "Please move my visit to next week."
    - "Is there an earlier appointment?"
    - "How do I change my booking?"
    - "Can I switch my appointment to another doctor?"
    - "Cancel my appointment."
    - "How do I cancel a booking?"
    - "Is there a cancellation fee?"
    - "I cannot attend my appointment."
    - "How much notice do I need to cancel?"
    - "I missed my appointment."
    - "When is my next appointment?"
    - "Please confirm my booking."
    - "I did not get an appointment reminder."
    - "Which doctor is my appointment with?"
    - "What time should I arrive for my visit?"
    - "Show my upcoming appointments."
    - "Do you offer video appointments?"
    - "Can I have a telephone consultation?"
    - "I need a same-day appointment."
    - "Do you have weekend appointments?"
    - "Are evening appointments available?"
    - "Can I book a home visit?"
  prescriptions:
    - "I need a prescription refill."
    - "How do I order a repeat prescription?"
    - "Please renew my medication."
    - "How many refills do I have left?"
    - "Can I request a refill online?"
    - "My prescription has expired."
    - "Is my prescription ready?"
    - "What is the status of my refill?"
    - "How long does a prescription take?"
    - "Has the doctor approved my medication?"
    - "When can I collect my prescription?"
    - "My prescription is delayed."
    - "I want to change my pharmacy."
    - "Send my prescription to another pharmacy."
    - "Which pharmacy has my prescription?"
    - "Can my medication be delivered?"
    - "The pharmacy did not receive my prescription."
    - "Can someone else collect my medication?"
    - "How much does a prescription cost?"
    - "Do I qualify for free prescriptions?"
    - "Is there a cheaper generic medication?"
    - "How do I pay for my prescription?"
    - "Can I prepay for prescriptions?"
    - "Why has my medication gone up in price?"
    - "My prescription has the wrong dose."
    - "I was given the wrong medication."
    - "An item is missing from my prescription."
    - "I lost my prescription."
    - "The quantity on my prescription is wrong."
    - "Please remove a medication from my repeat list."
  french:
    - "Translate this into French.\n\nThe market opens at seven on Saturdays. Arrive early for the best fish."
    - "Translate this into French.\n\nYour appointment is on Monday at ten. Please arrive five minutes early."
    - "Translate this into French.\n\nWe walked along the river until dark. The last bus had gone. A farmer drove us home."
    - "Translate this into French.\n\nThe report is due at the end of the quarter. Send your figures to the finance team."
    - "Please translate the following text to French.\n\nTake this medication with food. Ask your pharmacy if you need a refill."
    - "Please translate the following text to French.\n\nOur hotel has forty rooms and a garden. Breakfast is served on the terrace."
    - "Please translate the following text to French.\n\nWhales travel thousands of miles each year. They feed in cold water and breed in warm seas."
    - "Please translate the following text to French.\n\nThe match was postponed because of snow. A new date will be announced soon."
    - "Give me the French version of this.\n\nThank you for the birthday present. The scarf is just my colour. I wear it every day."
    - "Give me the French version of this.\n\nThe clinic has hired two more doctors. Waiting times for a visit have halved."
    - "Give me the French version of this.\n\nPress the green button to start the machine. Do not open the lid while it is running."
    - "Give me the French version of this.\n\nThe castle was built in the twelfth century. Only the north tower remains."
    - "English to French:\n\nPrescription charges will rise in April. Children remain exempt."
    - "English to French:\n\nMelt the butter in a large pan. Add the onions and cook them slowly."
    - "English to French:\n\nMy brother is learning the violin. He practises every evening. The dog leaves the room."
    - "English to French:\n\nTomorrow will start cloudy. Sunshine is expected by the afternoon."
test:
  reworded:
    appointments:
      - "any chance someone could squeeze me in today to look at this knee"
      - "Work's dumped a meeting on me so Thursday at 3 is a no-go now"
      - "I wrote it on the back of an envelope and the envelope's gone. Am I meant to be coming in on the 12th or the 21st?"
      - "feeling loads better, give my slot to someone who needs it"
      - "Stuck behind a tractor, going to be 15 mins late, will she still take me?"
      - "little one is due her jabs, when can I bring her in"
      - "Does the lady GP have anything free after school pick-up?"
      - "pencil me in for bloods, first thing if poss"
      - "Ten minutes is never enough, can I get a double next time I'm in?"
      - "Mum can't manage the stairs any more, could somebody come out and see her at the house"
      - "Stick me on the list in case anybody drops out tomorrow"
      - "totally slept through my 8:40, so sorry, can we try again"
    prescriptions:
      - "down to my last three blood pressure tablets"
      - "my blue puffer's nearly empty, can you sort another"
      - "Chemist is looking at me blankly and says nothing's come through from you"
      - "I'm away for two months so I'll need enough of my thyroid pills to tide me over"
      - "These are 20s and I've always had 10s, has somebody slipped up?"
      - "left my insulin pens on a train, what now"
      - "We've moved across town and it's a trek to the old place for my meds, can they go to the one by the station?"
      - "same again on the sertraline please"
      - "Nowhere has my HRT patches in stock, can the doc write up a different brand?"
      - "I've just turned sixty, do I still have to fork out for my tablets"
      - "Dad muddles his pills, could they come in those day-by-day blister trays"
      - "The hospital started me on a blood thinner and said you'd take over supplying it"
  misspelt:
    appointments:
      - "need 2 bk an apointmnt 4 tmrw"
      - "CANCLE MY APPOINMENT ON FRYDAY"
      - "cn i c a dr 2day"
      - "reshedule my vist pls"
      - "wat tym is my appt"
    prescriptions:
      - "need my perscripshun refiled"
      - "IS MY MEDICASHUN REDDY YET"
      - "rpt prscrptn pls"
      - "send it 2 a diffrent farmacy"
      - "run out of tablits need sum mor"
  follow-up:
    appointments:
      - ["I'd like to see a doctor", "I'm Wren, happy to help. There's 9:10 on Tuesday or 4:30 on Wednesday.", "the later one"]
      - ["Can I move my appointment?", "The next opening is 26 March.", "That's nearly a month away, and it was you who changed it on me the last two times."]
      - ["Book me in with the nurse", "Of course. What's your date of birth?", "14 Feb 1979"]
      - ["When's my check-up?", "Friday at 11, at Alder House.", "Can it be by video?", "Yes, I can switch it. Shall I?", "yes pls"]
      - ["Cancel tomorrow's visit", "Done. As it's under 24 hours there is a £15 fee.", "seriously??"]
      - ["Any Saturday appointments?", "We have 10:20 this week.", "Who with?", "Our locum, in room 4.", "I'd honestly rather wait for my usual one, as I don't want to explain the whole story again."]
      - ["My son needs to be seen today", "I can do 2:45 at the Parkside branch.", "could his sister come too?"]
    prescriptions:
      - ["I need a refill", "Wren here. I see ramipril and atorvastatin. Which one?", "both"]
      - ["Is my prescription ready?", "It's waiting for a signature and should be ready on Monday.", "I asked over a week ago and I've only enough to last until Saturday, so that's no use to me."]
      - ["Change my pharmacy please", "Certainly. Which would you like?", "the one on Mill Lane"]
      - ["What do prescriptions cost?", "£9.50 an item.", "I have four a month", "Then our yearly pass at £110 is cheaper.", "can I spread that out?"]
      - ["I got the wrong tablets", "I'm sorry. What does the label say?", "50mg, twice daily"]
      - ["Can my medication be delivered?", "Yes, on Tuesdays.", "Is it free?", "It is for over-65s.", "And if I happen to be out, would they leave it with the woman next door?"]
      - ["Renew my inhaler", "Sent to Larch Pharmacy just now.", "they shut down last month!"]
    french:
      - ["Translate into French: Can you come to dinner? We eat at eight.", "Peux-tu venir dîner ? Nous mangeons à huit heures.", "more formal please"]
      - ["In French please: The shop is closed. Come back tomorrow.", "Le magasin est fermé. Revenez demain.", "And how would it go if it were next week instead?"]
  new topic:
    appointments:
      - ["Refill my statins", "Sent to Larch Pharmacy.", "thanks. can I also see the nurse next week?"]
      - ["Hi!", "Hello, I'm Wren. What can I do for you?", "cancel Friday's appointment"]
      - ["Is my prescription ready?", "Yes, since this morning.", "When's my next check-up?"]
      - ["French for: Good luck. See you soon.", "Bonne chance. À bientôt.", "Lovely. Now I need to get in front of a doctor about my back, any day but Monday."]
      - ["Change my pharmacy", "To which one?", "Mill Lane", "All updated.", "any GP slots tomorrow?"]
    prescriptions:
      - ["Book me in for Tuesday", "You're booked at 9:10.", "Also need more inhalers"]
      - ["Horrible weather today", "It is! How can I help?", "is my refill ready"]
      - ["Cancel my visit", "That's cancelled.", "Thanks. One more thing, my tablets keep going to the old chemist and I want them sent elsewhere."]
      - ["Translate to French: It is raining. Take a coat.", "Il pleut. Prends un manteau.", "reorder my metformin"]
      - ["When's my appointment?", "Thursday at 2.", "Which room?", "Room 6.", "ok and what do you charge per prescription?"]
    base:
      - ["Book a check-up", "You're in on 8 May at 10.", "tallest mountain in Africa?"]
      - ["Refill my tablets", "Done, ready Thursday.", "thanks! know any good board games for two?"]
      - ["Move my appointment to Monday", "Moved to 3:15.", "Write a haiku"]
      - ["Is my medication ready?", "Yes, at Larch Pharmacy.", "Unrelated, but how do I make a column add itself up in a spreadsheet?"]
      - ["In French: I like cats. They are quiet.", "J'aime les chats. Ils sont calmes.", "how do volcanoes form"]
      - ["Cancel my booking", "Cancelled, no fee.", "who painted Guernica"]
  document:
    french:
      - "My mother-in-law only reads French, can you put this into it for her?\n\nYour appointment with the practice nurse is on Tuesday 9 April at 10:40. Please arrive ten minutes early and check in at the screen by the door. If you cannot attend, cancel at least one day before so that we can offer the time to another patient. Patients who arrive more than ten minutes late may be asked to rebook. You are welcome to bring a friend or relative with you to the visit."
      - "Repeat prescriptions take three working days to process. You can order online or leave the slip in the box at reception, but we cannot take requests by telephone. Your medication will be sent to the pharmacy you have chosen. Please order a week before you run out, and allow extra time around public holidays. If somebody else collects for you, they will be asked to confirm your address and to show identification.\nen français svp"
      - "Need this in French: I am writing to cancel my appointment on the fifth, as I will be travelling for work that week. I would like to book another with the same doctor, ideally in the early morning or after five. If nothing is available this month, a telephone consultation would be fine. I did not receive a reminder last time, so please check that you have the right number for me. Thank you for your help and sorry for the short notice."
      - "Dear pharmacist, I am on holiday here and have lost the bag that held my medication. I take one tablet for blood pressure each morning and use an inhaler when needed. I have a photograph of my prescription and a letter from my clinic at home. Could you give me enough for nine days, and tell me what it will cost? A generic version is fine if you do not have the same brand. I can come back later today to collect it.\n\nHow would I say all that in French?"
      - "Render the notice below for our French-speaking patients.\nFrom June, same-day appointments will be released at eight each morning and again at one. Routine visits can be booked up to six weeks ahead. Evening sessions move from Monday to Wednesday, and video consultations will be offered every weekday. Home visits must be requested before eleven. Last month two hundred appointments were missed, so please let us know if you no longer need yours."
      - "Because of a national shortage, your usual tablets have been replaced with a generic medication. The dose and the active ingredient are the same, although the box and the colour are different. Your next refill will cover twenty-eight days rather than fifty-six, and you will not pay any extra prescription charge. Finish your old supply first, and return anything out of date to the pharmacy for safe disposal. -> French, thanks"
    appointments:
      - "Good morning. I hope you are all well after the flooding. My daughter has finally fixed a date for her graduation, which we had nearly given up on, and it means we will be driving north on the Wednesday and staying with my cousin until the Sunday. I only noticed when I turned the calendar over that I am supposed to be with you on the Thursday about my hip. I hate to be a nuisance when you are so busy. Could you find me a day the week after?"
      - "Can you fit my father in some time this week? Here's what his carer sent:\n\nHi, he was in good spirits today and ate all his lunch. We did the crossword and walked to the end of the road. I've noticed that he has the television much louder than before and he didn't hear the doorbell twice. It may only be wax but I think someone ought to look in his ears. I can drive him any morning except Friday. Also you are low on washing powder and bin bags."
    prescriptions:
      - "Hello, it has been quite a fortnight. We had the kitchen ripped out, and everything from the cupboards went into boxes in the garage, and then my husband very helpfully took what he thought was rubbish to the tip. I have now been through every remaining box twice. It seems that the tin with two months of my thyroid tablets went with the old saucepans. I have four left in my handbag. Would you send a fresh lot to the chemist for me?"
      - "Please reissue the item they mention below.\nDear customer, thank you for using Larch Pharmacy. We have prepared two of the three items on your order and they are waiting at the counter. We could not supply the eye drops because the form from your surgery was unsigned and has now lapsed. Please ask them for a new one. Note that our car park is being resurfaced this week and we close for lunch between one and two. Replies go to shop@example.com."
    base:
      - "Suggest a catchy title for this.\n\nWhen we took on the allotment it was waist deep in brambles and hid most of a bathtub. The first year we grew nothing but potatoes and blisters. By the third we had beans, a leaning shed and a running feud with the pigeons. I have learned that the old hands are right about nearly everything, that nobody needs six courgette plants, and that the best hour of the week is the one spent sitting on an upturned bucket."
      - "A train leaves the coast at nine in the morning and travels inland at eighty kilometres an hour. A second train leaves the capital, four hundred kilometres away, half an hour later and travels towards the coast at one hundred kilometres an hour. The first train stops once, for ten minutes, after its first hour. The second does not stop at all. Both run on parallel tracks and keep a constant speed while moving. Work out when they pass each other."
  off topic:
    base:
      - "How long is the Great Wall of China?"
      - "do you ever get tired"
      - "How do I centre a div?"
      - "What's the derivative of x squared times sin x?"
      - "Write a toast for my sister's wedding"
      - "Should I rent or buy if I might move in three years?"
      - "explain the offside rule"
      - "My sourdough won't rise, any ideas"
      - "good night!"
      - "What does git rebase do?"
      - "Names for a ginger kitten"
      - "why is the sky blue"
      - "Plan three days in Lisbon on a budget"
      - "How do I change a bike tyre?"
      - "How does the appointment of a Supreme Court justice work?"
      - "Where can I get a refill for my fountain pen?"
      - "What caused the French Revolution?"
      - "Which book should I read first in a long fantasy series?"
      - "Which drawing tablet is good for a beginner?"
      - "How do I schedule a cron job for every Monday?"
