# Model-written and model-labelled.
descriptions:
  mobile: "Mobile plans, allowances, roaming and charges"
  broadband: "Fixing broken or slow home internet"
  summarise: "Summarises a pasted text"
train:
  mobile:
    - "How do I change my mobile plan?"
    - "I want to upgrade my plan."
    - "Can I move to a cheaper plan?"
    - "What mobile plans do you offer?"
    - "Switch me to the unlimited plan."
    - "Do you have a family plan?"
    - "Why is my mobile bill so high?"
    - "There is an extra charge on my bill."
    - "Please explain my phone bill."
    - "I was charged twice this month."
    - "When is my bill due?"
    - "I want to dispute a charge."
    - "How much does roaming cost?"
    - "Can I use my phone abroad?"
    - "Is roaming included in my plan?"
    - "I need a roaming pass."
    - "What are the rates for international calls?"
    - "Why do I have roaming charges?"
    - "How much data do I have left?"
    - "I want to buy more data."
    - "When does my data allowance reset?"
    - "What happens if I go over my data limit?"
    - "Does unused data roll over?"
    - "How do I check my mobile usage?"
    - "When does my mobile contract end?"
    - "I want to cancel my phone contract."
    - "Is there an early termination fee?"
    - "How do I renew my contract?"
    - "What is the notice period on my plan?"
    - "Can I get a SIM-only contract?"
  broadband:
    - "My internet is not working."
    - "I have no internet connection."
    - "My broadband is down."
    - "Is there an outage in my area?"
    - "I cannot get online at home."
    - "When will my internet be restored?"
    - "My internet is very slow."
    - "Why is my download speed so low?"
    - "How do I run a speed test?"
    - "My broadband slows down in the evening."
    - "I am not getting the advertised speed."
    - "How can I improve my upload speed?"
    - "My router has a red light."
    - "How do I reset my router?"
    - "My router will not turn on."
    - "What do the router lights mean?"
    - "The modem keeps restarting."
    - "I need a replacement router."
    - "My Wi-Fi keeps dropping."
    - "The Wi-Fi signal is weak upstairs."
    - "My laptop cannot connect to the Wi-Fi."
    - "I cannot find my Wi-Fi network."
    - "How do I change the Wi-Fi channel?"
    - "Wi-Fi is connected but there is no internet."
    - "I need to book an engineer."
    - "How do I report a line fault?"
    - "When is the engineer coming?"
    - "Can you test my broadband line?"
    - "What is the status of my fault report?"
    - "The engineer did not fix my connection."
  summarise:
    - "Summarise this text.\n\nThe council voted to extend the library's opening hours. The change starts in May and will be reviewed after a year."
    - "Summarise this text.\n\nA storm brought down cables across the valley on Sunday. Thousands of homes had no internet for two days. Repairs are now complete."
    - "Summarise this text.\n\nHoneybees share the location of flowers by dancing. The angle of the dance gives the direction and its length gives the distance."
    - "Summarise this text.\n\nThe home side trailed by two goals at half time. A substitute scored twice and they won on penalties."
    - "Give me a short summary of the following.\n\nMobile bills rose by six percent last year. Analysts blame roaming fees and longer contracts."
    - "Give me a short summary of the following.\n\nThe bakery opened in a former post office. It now employs twelve people and supplies three schools."
    - "Give me a short summary of the following.\n\nResearchers followed four hundred adults for a decade. Those who walked daily slept better. The effect was strongest in winter."
    - "Give me a short summary of the following.\n\nThe meeting covered next year's hiring. Two roles were approved and a third was put on hold."
    - "Write a one-sentence summary.\n\nThe museum has recovered a painting lost for fifty years. It was found in an attic during a house sale."
    - "Write a one-sentence summary.\n\nRouters work best in an open, central position. Thick walls and mirrors weaken the Wi-Fi signal."
    - "Write a one-sentence summary.\n\nRail services will be replaced by buses this weekend. Journeys may take an hour longer. Bicycles cannot be carried."
    - "Write a one-sentence summary.\n\nTomatoes need steady watering and plenty of sun. Removing side shoots gives larger fruit."
    - "What are the main points of this passage?\n\nMany customers pay for data they never use. A smaller plan would save the average family ninety pounds a year."
    - "What are the main points of this passage?\n\nThe novel follows two sisters who inherit a farm. One wants to sell and the other refuses to leave."
    - "What are the main points of this passage?\n\nThe central bank held interest rates steady. Inflation has eased, but wages are still rising quickly."
    - "What are the main points of this passage?\n\nThe school is trying a later start to the day. Attendance has improved. Some parents find the hours difficult."
test:
  reworded:
    mobile:
      - "you lot took 61 quid off me and it's meant to be 25, what gives"
      - "Off to Turkey on Friday, am I going to get stung if I use maps on my handset over there?"
      - "my teenager has torched all her gigs on videos and it's only the 9th"
      - "How long am I still shackled to you for this handset?"
      - "I barely ring anybody, I'm 81, it seems silly paying all this for minutes I never touch. Is there something smaller?"
      - "A rival is doing 100GB for a tenner. Match it or I walk"
      - "what's the damage for ringing my nan in Jamaica for half an hour"
      - "I'd like to take my number with me to another network, need the code"
      - "put a fiver of credit on my pay as you go pls"
      - "Some horoscope thing keeps texting me and every text costs three pounds, never signed up for it"
      - "can me and the missus share one pot of minutes and texts"
      - "Is there a way to put a ceiling on what my son can run up on his cell each month"
    broadband:
      - "the box in the hall is blinking orange and nothing loads"
      - "Films just sit there with the spinny circle, every single night from about eight"
      - "I freeze on every work video call and my boss says I sound like a robot"
      - "puppy chewed through the thin white lead that goes into the wall and now the whole house is offline"
      - "ping is like 400 and im rubberbanding all over the map, wired in too"
      - "Back bedroom is a total dead zone, kitchen's fine"
      - "So they were digging up the pavement outside this morning, and I thought nothing of it, but since then neither the telly nor the tablet can reach anything."
      - "websites take about a week to open on the PC"
      - "Is it just us or has the whole street lost the web?"
      - "keep getting DNS server not responding on everything in the flat"
      - "Stayed in all day for your bloke to come and mend the fibre and he never showed"
      - "whenever it rains we get kicked off every ten minutes"
  misspelt:
    mobile:
      - "y is my fone bil so hi dis mnth"
      - "HOW MUCH IS ROMING IN SPANE"
      - "nd mre dta pls ran out"
      - "wen dose my contarct finsih"
      - "can i chnage 2 a cheeper plna"
    broadband:
      - "intenret not wrking agen"
      - "ROOTER FLASHIN RED NO CONECTION"
      - "wfi kps drppng"
      - "brodband sooo slooow 2day"
      - "need an enginer 2 cum fix teh line"
  follow-up:
    mobile:
      - ["What mobile plans do you have?", "Pip here! Sprout is 10GB for £9 and Oak is unlimited for £24.", "the second one"]
      - ["Why's my phone bill higher?", "I can see £14.20 of calls to a premium number on 3 June.", "That can't be right, I was in hospital that whole week and I'd like somebody to look at it properly."]
      - ["Can I use my data in Canada?", "Yes, with a Wander Pass at £6 a day. How long are you away?", "about twelve days"]
      - ["I've run out of data", "I can add 5GB for £7.", "Anything smaller?", "There's 1GB for £3, valid until the 28th.", "go on then"]
      - ["When can I leave my phone contract?", "It ends on 4 November. Leaving today would cost £132.", "That's daylight robbery after nine years with you."]
      - ["I want to add my daughter to my plan", "Lovely! An extra line is £8 a month.", "And a third?", "That one would be £6.", "Would each of them get their own, or does it all come out of mine?"]
      - ["You billed me twice for my mobile", "Sorry about that. I've sent £22 back to your card.", "how long will that take?"]
    broadband:
      - ["My internet's down", "Pip here, let's sort it. What colour is the light on the hub?", "sort of amber"]
      - ["Wi-Fi keeps cutting out", "Please unplug the hub for thirty seconds and try again.", "I've done that four times already, and frankly I'm tired of being told the same thing by every one of you."]
      - ["I need an engineer for my broadband", "I have Tuesday morning or Thursday afternoon.", "Thursday"]
      - ["Broadband is crawling", "What does a speed test show?", "3 meg", "That's well below your 70. Is that with a cable?", "no, should it be?"]
      - ["Is there an outage in Millbrook?", "Yes, a cabinet was damaged. We expect a fix by 6pm.", "you said that yesterday"]
      - ["Router won't start", "Is the power lead firmly in?", "Yes", "Hold the pinhole button for ten seconds.", "Okay, it made a little click, came on for a moment and then went dark again like before."]
      - ["No Wi-Fi in the loft", "I can post you a Beacon booster.", "where would I put it?"]
    summarise:
      - ["Summarise this text.\n\nThe ferry will stop running in October. Islanders have started a petition and the operator blames fuel prices.", "The ferry ends in October over fuel costs, and islanders object.", "even shorter"]
      - ["Sum this up: The trial of a four-day week ended in March. Output held steady and sick days fell by a third.", "A four-day week kept output level and cut sickness.", "Could I have that as two bullets, keeping the figure?"]
  new topic:
    mobile:
      - ["My router is flashing red", "Please restart it. The line looks fine from here.", "thanks, that worked. How much data is left on my phone?"]
      - ["hello there", "Hi, I'm Pip! How can I help?", "roaming prices for Japan"]
      - ["Internet's been down all day", "An engineer is booked for Monday.", "Also, cheaper SIM plans?"]
      - ["Summarise: The fair was cancelled because of rain. Tickets remain valid for June.", "The fair moved to June.", "Great. While I'm here, there's a nine pound charge on my mobile I don't recognise."]
      - ["Wi-Fi is slow", "Try channel 11.", "Better now", "Glad to hear it!", "when's my phone contract up"]
    broadband:
      - ["How much is roaming in Italy?", "It's £2 a day.", "ok thanks. my home internet keeps dropping btw"]
      - ["Morning, how are you?", "Very well, thanks for asking!", "router's dead"]
      - ["Move me to the unlimited plan", "Done, from 1 August.", "Now the wifi problem"]
      - ["Give me the gist: Sales rose in spring. They fell again in summer.", "Sales rose, then fell.", "Different thing, nothing in the house has been able to get online since last night."]
      - ["When's my phone bill due?", "On the 15th.", "How much?", "£27.50.", "Any broadband outages nearby?"]
    base:
      - ["My broadband is down", "It should be back by noon.", "capital of Peru?"]
      - ["How much data have I got?", "4.2GB until Friday.", "Thanks. What can I cook with leeks and eggs?"]
      - ["Reset my router", "Done, it's restarting.", "tell me a joke"]
      - ["Is roaming free in Portugal?", "Yes, up to 12GB.", "Who was the first person to sail around the world?"]
      - ["Summarise: The pool closes Monday. It reopens in May.", "The pool is shut until May.", "what's 17 times 23"]
      - ["Cancel my phone contract", "It will end on 30 April.", "Cheers. Any tips for getting a toddler to sleep through the night?"]
  document:
    summarise:
      - "tl;dr please\nDear customer, from 1 April the monthly price of your mobile plan will rise by £1.80. Your data allowance will go up from 20GB to 25GB at the same time. Roaming in Europe will no longer be included and will cost £2 for each day you call, text or use data. If you are within your minimum term you may cancel without a fee in the next thirty days. Any add-ons will stay at their current price until they expire."
      - "Our broadband first went down on the third of the month. We restarted the router several times and were told there was no outage in the area. An engineer came on the ninth, replaced the wall socket and left, but the connection dropped again that evening. A second engineer found water in the street cabinet. Since that repair the line has stayed up, although the speed is roughly half of what we used to get.\n\nBoil that down to a line for me."
      - "I haven't time to read all this, what's the gist?\n\nCustomers who exceed their data allowance are charged per megabyte unless a spending cap is in place. Caps can be set between five and one hundred pounds and take effect on the next bill date. Calls to premium numbers and international calls count towards the cap, while handset repayments do not. Once the cap is reached, chargeable services are barred until the following month, apart from emergency calls."
      - "Network notice: between midnight and six on Wednesday we will replace fibre equipment at the Eastfield exchange. Home internet will be unavailable for up to two hours and routers may show a red light. Please do not reset your router, since it will reconnect by itself. If you are still offline at eight, switch it off for a minute and then report a fault. Customers with care alarms have been contacted separately. Condense the above into three bullets."
      - "Key takeaways only: A survey of two thousand mobile users found that a third were still paying for a handset they had already paid off. Older customers were the least likely to switch plan when their contract ended. SIM-only deals were on average eighteen pounds a month cheaper. The authors want networks to cut bills automatically at the end of the term, while the networks say that their reminder texts already give people enough warning."
      - "Slow Wi-Fi is more often caused by the home than by the line. Routers hidden in cupboards lose much of their range, and in blocks of flats dozens of networks compete for the same channel. Older laptops may only support the slower band. Before booking an engineer, run a speed test over a cable and compare it with a wireless one. If the wired result is good, a mesh system will probably help more than a faster package.\n\ncan you recap that in 20 words or so"
    mobile:
      - "Hello, I went to my niece's wedding in Morocco last month. It was a lovely week, though the flight was late and my suitcase went to another city. I kept my phone in the hotel safe nearly the whole time and only took it out for photographs and one short call home to the neighbour who had the cat. Now I'm back I find that £188 has gone out of my account instead of the usual £19. Can you tell me what that was for and get it reduced?"
      - "Which tariff would suit me best?\n\nI've just started as a delivery driver, so I have maps running on my phone for nine hours a day and I listen to podcasts between drops. Before this I sat in an office and hardly used two gigabytes. I also ring my brother in Poland on Sundays, usually for an hour as he does go on. Money is a bit tight until my probation finishes, and I don't need a new handset because this one is only a year old."
    broadband:
      - "Dear team, we moved into the cottage in February and have spent most of the time since decorating. My wife teaches piano over video and I do the accounts for a couple of farms, so we are both at home all day. Ever since the plasterer moved the white box from the hall to the pantry, her lessons cut out halfway through and my files won't send. We've put it back where it was and it's no better. Could someone please get it working again?"
      - "Please send someone to fix this. Forwarding what my tenant wrote:\nHi, sorry to bother you on a weekend. The bins were collected fine and the boiler is behaving. However a lorry caught the overhead wire on Thursday and it is now hanging across the front garden. None of us has been able to get online since, and I've got coursework due on Wednesday, so I have been going to the library every evening. The account is in your name so they wouldn't talk to me."
    base:
      - "Continue this story for another paragraph.\n\nThe lighthouse keeper had not seen a ship for eleven days. Each morning he polished the lens, wound the clockwork and wrote the same three words in the log. On the twelfth day he came down the stairs to find wet footprints leading from the door to the kitchen, where the kettle was already warm. He stood for a long while with his hand on the rail, listening to somebody humming a tune his mother used to sing."
      - "Rub 200 grams of butter into 400 grams of flour until it looks like breadcrumbs. Stir in 100 grams of sugar and two beaten eggs, then chill the dough for half an hour. Roll it out, line a tin and fill it with six sliced apples and a spoon of cinnamon. Cover with the remaining pastry, brush with milk and bake for forty minutes, until the top is golden and the juices bubble at the edge. Serves eight.\n\nHow would I make this vegan?"
  off topic:
    base:
      - "Which planet has the most moons?"
      - "hey, how's your day going"
      - "Write a Python function that reverses a linked list."
      - "Solve 3x + 7 = 31"
      - "Write a limerick about a goat"
      - "My flatmate never washes up, how do I bring it up?"
      - "why did the Roman empire split in two"
      - "Best way to get red wine out of a carpet?"
      - "I'm bored"
      - "Explain photosynthesis like I'm five"
      - "SQL to find duplicate rows in a table"
      - "Recommend a good detective novel"
      - "How should I train for a first 10k?"
      - "Is a tomato a fruit"
      - "Which router bit should I use for rounding over oak shelves?"
      - "How do I make a felt mobile to hang over a cot?"
      - "What is the charge of an electron?"
      - "Are there still bison roaming wild in Europe?"
      - "What does a civil engineer do all day?"
      - "What is a summary offence in English law?"
