# Model-written and model-labelled.
descriptions:
  access: "Login problems and account access"
  billing: "Subscriptions, payments and invoices"
  sentiment: "Classifies the sentiment of a pasted text"
train:
  access:
    - "I forgot my password."
    - "How do I reset my password?"
    - "The password reset email did not arrive."
    - "My reset link has expired."
    - "I want to change my password."
    - "My new password does not work."
    - "My account is locked."
    - "How do I unlock my account?"
    - "I had too many failed login attempts."
    - "I cannot log in."
    - "Why is my account disabled?"
    - "The login page shows an error."
    - "How do I set up two-factor authentication?"
    - "I am not receiving my verification code."
    - "I lost my authenticator device."
    - "Where are my backup codes?"
    - "Turn off two-factor authentication."
    - "My 2FA code is invalid."
    - "Single sign-on is not working."
    - "How do I log in with SSO?"
    - "Can I sign in with my company account?"
    - "I get a SAML error when signing in."
    - "How do I enable SSO for my team?"
    - "SSO sends me to the wrong account."
    - "I forgot my username."
    - "How do I change my login email?"
    - "I no longer have access to my email address."
    - "Which email is my account under?"
    - "How do I recover my account?"
    - "I cannot verify my email address."
  billing:
    - "Where can I download my invoice?"
    - "Send me last month's invoice."
    - "Add my VAT number to the invoice."
    - "My invoice has the wrong address."
    - "I need a receipt for my payment."
    - "Can invoices go to our finance team?"
    - "How do I upgrade my subscription?"
    - "I want to downgrade my plan."
    - "How much is the Pro plan?"
    - "Can I switch to annual billing?"
    - "How do I add seats to my subscription?"
    - "What plans are available?"
    - "Cancel my subscription."
    - "How do I turn off auto-renewal?"
    - "When does my subscription renew?"
    - "Can I pause my subscription?"
    - "Is there a fee for cancelling?"
    - "I want to cancel my free trial."
    - "How do I update my credit card?"
    - "My payment failed."
    - "Which payment methods do you accept?"
    - "Can I pay by bank transfer?"
    - "Why was my card declined?"
    - "Remove my saved payment method."
    - "I want a refund."
    - "I was charged twice."
    - "What is your refund policy?"
    - "When will I receive my refund?"
    - "Why was I charged after cancelling?"
    - "I do not recognise this charge."
  sentiment:
    - "Classify the sentiment of this text.\n\nThe hotel was spotless and the staff were kind. We will be back next year."
    - "Classify the sentiment of this text.\n\nI was locked out of my account for three days. Nobody answered my messages."
    - "Classify the sentiment of this text.\n\nThe parcel arrived on Tuesday. It contained two cables and a manual."
    - "Classify the sentiment of this text.\n\nThe film dragged from the first scene. I left before the end."
    - "Is this positive, negative or neutral?\n\nThe refund came within an hour. The subscription was easy to cancel too."
    - "Is this positive, negative or neutral?\n\nThe soup was cold and the bread was stale. The waiter just shrugged."
    - "Is this positive, negative or neutral?\n\nThe committee meets once a month. Minutes are posted in the hall."
    - "Is this positive, negative or neutral?\n\nThese boots are wonderful. I walked twenty miles. Not one blister."
    - "What is the sentiment of the following?\n\nOur team played terribly. It was a long and miserable trip home."
    - "What is the sentiment of the following?\n\nThe new login page is a joy. I have not needed a password reset since."
    - "What is the sentiment of the following?\n\nThe concert was the best I have seen. The whole crowd sang along."
    - "What is the sentiment of the following?\n\nThe road will close for a week. A diversion is signposted."
    - "Label the sentiment.\n\nThe invoice was wrong again. I am tired of chasing these people."
    - "Label the sentiment.\n\nMy daughter adores her new teacher. She runs to school every morning."
    - "Label the sentiment.\n\nThe blender broke after two uses. It also leaks. Avoid it."
    - "Label the sentiment.\n\nThe book has twelve chapters. It was first printed in spring."
test:
  reworded:
    access:
      - "it keeps saying my details are wrong and I KNOW they're right"
      - "dropped my phone in a lake and that's where the six digit thingies came from"
      - "I type everything in, hit the button, and it just dumps me back on the same screen"
      - "Somebody in another country has been poking round in my profile and it wasn't me"
      - "Haven't used this since 2021 and I've no clue what I put as the secret word"
      - "the guy who was our only admin quit and now none of us can get in"
      - "why does it boot me out every five minutes and make me prove who I am again"
      - "Fat-fingered it three times and now I'm in the sin bin for 24 hours?"
      - "can I use my fingerprint or a passkey instead of typing stuff each time"
      - "I left myself signed on at a library computer, can you kick that session off"
      - "I've clicked on every traffic light and bus there is and it still won't let me through the front door"
      - "My colleague invited me to the workspace but I just get a page saying 403 not permitted"
    billing:
      - "you've helped yourselves to 240 dollars and I haven't touched the thing since March"
      - "Our bean counters want paperwork for everything we spent with you last year"
      - "we're down from twelve people to seven, don't fancy shelling out for the empty chairs"
      - "any deal for charities or students?"
      - "The bank sent me new plastic so the old number's going to bounce"
      - "I'm done with this product, stop taking my money"
      - "Is it cheaper if we stump up for the whole year in one go"
      - "thought it was a freebie for 30 days and now there's a line on my bank statement"
      - "Procurement won't release funds unless the PO number is printed on it"
      - "It was 15 a month, now it's 19. When did I agree to that?"
      - "could we settle up in euros rather than dollars"
      - "got a promo voucher from a podcast, where do I stick it"
  misspelt:
    access:
      - "frgot my pasword"
      - "CANT LOGG IN ACOUNT LOKED"
      - "verifcation cod nvr came"
      - "cnt sgn in 2 my acct"
      - "resett lnik dosnt wrk"
    billing:
      - "wheres my invioce 4 march"
      - "CANCLE MY SUBSCRIBTION NOW"
      - "u chrgd me 2x wnt refnd"
      - "paymnet faild need 2 updat crd"
      - "hw much is teh anual plan"
  follow-up:
    access:
      - ["I forgot my password", "Juno here! I've sent a link to j***@example.com.", "nothing yet"]
      - ["My account's locked", "It will unlock by itself in 12 hours.", "I have a client presentation in forty minutes and everything is in there, so that really isn't good enough."]
      - ["My 2FA code is rejected", "Do you get it by text or from an app?", "the app"]
      - ["Can't sign in with SSO", "What error do you see?", "E417", "Your certificate has expired. An admin needs to upload a new one.", "where would she do that?"]
      - ["I lost my authenticator", "Do you still have the ten backup codes?", "I think I printed them, but we've moved office twice since and I wouldn't know where to start looking."]
      - ["Login page keeps looping", "Try a private window.", "Same", "Please clear your cookies for our site.", "ugh, still the same"]
      - ["Change my login email", "Sure. What should it be?", "sam@example.com"]
    billing:
      - ["I need an invoice", "Juno here! For which month?", "April and May"]
      - ["I want a refund", "I can return $38 of the $114, for the unused time.", "Why only part of it? Nobody warned me it was coming and I'd have said no if they had."]
      - ["How much is the Team plan?", "It's $12 a seat monthly. How many of you are there?", "nine"]
      - ["Cancel my subscription", "Would 30% off for three months change your mind?", "No", "Understood. Shall I end it on 31 July?", "do it"]
      - ["My payment failed", "The card ending 0042 was declined on Monday.", "try it again now"]
      - ["Switch us to annual billing", "That would be $960, saving $192.", "Starting when?", "Today, with credit for this month.", "Could it wait until the first, since that's when our new financial year begins?"]
      - ["I was charged twice", "You're right. One will be reversed within ten days.", "third time this year, unbelievable"]
    sentiment:
      - ["Classify the sentiment: The room was tiny. The view made up for it.", "Positive.", "why not mixed?"]
      - ["Positive or negative? The bus was late again. I got soaked.", "Negative.", "And this one: the driver was lovely and waited for me."]
  new topic:
    access:
      - ["Send me the June invoice", "It's on its way.", "thanks. my coworker is locked out, can you help her?"]
      - ["hey", "Hi, I'm Juno. What's up?", "forgot my password"]
      - ["Upgrade us to Pro", "You're on Pro as of today.", "Now set up 2FA"]
      - ["Sentiment? I loved it. Would go again.", "Positive.", "Separate issue, the desktop app won't accept my credentials since this morning."]
      - ["When do we renew?", "On 2 October.", "How much?", "$480.", "SSO is broken btw"]
    billing:
      - ["Reset my password", "Link sent.", "I'm in, thanks. Where are my invoices?"]
      - ["Happy Friday!", "And to you! How can I help?", "cancel my subscription"]
      - ["My account is locked", "I've unlocked it.", "Pro plan price?"]
      - ["Label the sentiment: Awful service. Never again.", "Negative.", "Right. Also you seem to have taken money from us twice this month."]
      - ["2FA code isn't arriving", "I've resent it.", "Got it", "Great!", "update my card too"]
    base:
      - ["I can't log in", "Try now, I've cleared the block.", "how far is Mars"]
      - ["Refund please", "$29 is on its way back.", "Thanks. What's a good houseplant for a dark room?"]
      - ["Enable SSO", "It's on for your team.", "Define serendipity"]
      - ["Download my invoice", "Here's INV-2291.", "While I wait for my train, can you explain how the tides work?"]
      - ["Sentiment: Great pizza. Fast too.", "Positive.", "who invented the telescope?"]
      - ["Change my password", "Done.", "dinner ideas?"]
  document:
    sentiment:
      - "Is this customer happy or cross?\n\nI have now reset my password four times this week. Each time the link takes twenty minutes to arrive, and each time the login page tells me it has expired. When I finally got through, the two-factor code went to a phone number I removed last year. Support told me to sign in to raise a ticket about not being able to sign in. My account is now locked for too many attempts, and I have lost two days of work."
      - "We moved from monthly to annual billing in January and it could not have been smoother. The unused part of the month was credited without our asking, the invoice had our VAT number on it, and the receipt went straight to finance. When we removed five seats in March, the refund was on our card in two days. I have managed subscriptions with a dozen vendors and this is the only one I never have to chase.\nthumbs up or thumbs down overall?"
      - "Tell me the mood of this review: Oh, marvellous, another renewal. I did so enjoy finding a charge of three hundred dollars for a subscription I cancelled in writing. The invoice was a treat as well, addressed to a company we have never heard of. I am told that the refund policy allows fourteen days, and that my reply from billing took fifteen. Truly a masterclass. I look forward to updating my card so that they can do it all again next year."
      - "The company switched to single sign-on on the first of the month. Staff now enter their work email and are sent to the company login page, after which they confirm a code in the authenticator app. Old passwords stopped working on the same day. Of two hundred accounts, eleven needed a manual unlock. Backup codes were issued by the help desk, and contractors will be moved over in the next phase, which is planned for autumn.\n\nHow does the writer feel: good, bad or neither?"
      - "Score the tone from 1 (furious) to 5 (delighted).\nI lost my phone on holiday and assumed that my account was gone for good, since I had never saved the backup codes. The recovery form took five minutes. Someone checked my identity the same afternoon, turned off two-factor and stayed on the chat until I had logged in and set it up again. They even helped me change my old login email. I wish my bank were half as good at this sort of thing."
      - "The Pro plan went up by four dollars a seat this year, which stung a little, and I still think the invoices are harder to read than they need to be. On the other hand they gave us three months' notice, let us keep the old price until renewal, and did not make a fuss when a payment failed. We thought about cancelling and looked at two cheaper products, but in the end we renewed for another year. pos/neg/mixed?"
    access:
      - "Hi there, I've just come back from ten months of parental leave, and it seems everything changed while I was away. The company has a new name, my laptop has been replaced and my old mailbox was closed in the spring. My manager says that all my projects are still in your app, and she can see my name on them. When I try to open it, though, it wants to send a code to the mailbox that no longer exists. How do I get back in?"
      - "Can you get my colleague back into her workspace? She sent me this:\n\nMorning! The trade show is going well and we've nearly run out of brochures. The hotel is grim but the coffee is good. One snag: I tried to open the demo on the stand's tablet, got my details wrong a few times because the keyboard is German, and now it says that I have been blocked for security reasons. I'm showing it to a big prospect at three. Could you ask them for me?"
    billing:
      - "Dear team, we are a small community theatre and used your product to organise last summer's festival, for which it was very handy. The volunteer who set it up has since gone to university. Our treasurer was preparing the books for the annual meeting and noticed that forty-five pounds has left our bank every month since, although nobody has opened it after August. That is a lot of costumes for us. Could you stop it and return what you can?"
      - "Please send a corrected copy, as per the note from our accounts department.\nHello, we are closing the quarter on Friday and several supplier documents have been rejected by the new system. The one from your software vendor, number 2291, shows our former office and has no purchase order reference or tax number. We cannot pay it as it stands. As a reminder, travel expenses are also due this week, and the team will be away at training on Thursday."
    base:
      - "Turn this into five quiz questions.\n\nOctopuses have three hearts and blue blood. Two hearts pump blood through the gills, while the third serves the rest of the body and stops when the animal swims. Most of their neurons are in their arms, which can taste what they touch. Having no bones, they can squeeze through any gap larger than their beak. Most species live for only a year or two, and the female usually dies soon after her eggs have hatched."
      - "We land on Friday at noon and leave on Monday evening. My partner likes galleries and long lunches, I like walking up things, and our son is nine and likes neither. We are staying near the old harbour and won't have a car. I've heard that the castle is closed on Sundays and that the boat to the island only goes in the morning. We'd like one afternoon at a beach, and nothing that starts before nine.\nMake an itinerary out of that."
  off topic:
    base:
      - "When did the Berlin Wall fall?"
      - "what's your favourite colour"
      - "Write a bash loop that renames every jpg in a folder"
      - "Is 391 prime?"
      - "Give me an opening line for a ghost story"
      - "How do I stop procrastinating?"
      - "difference between a crocodile and an alligator"
      - "How long do I boil an egg"
      - "lol ok you're funny"
      - "Explain recursion with an example"
      - "What should I get my dad for his 70th?"
      - "Convert 72 Fahrenheit to Celsius"
      - "easy songs for a ukulele beginner"
      - "How do vaccines work?"
      - "I'm locked out of my car with the keys inside, any tricks?"
      - "Give me an account of the Battle of Hastings."
      - "Why does a duck have a bill instead of teeth?"
      - "How do I take the log of a negative number?"
      - "Teach me a simple card trick"
      - "What is a sentimental novel in 18th-century literature?"
