# Model-written and model-labelled.
# Wordings of tasks done to a pasted text (the first eight of each are plain and literal), and texts that people paste.
tasks:
  summarise: [
    "Summarise this text.", "Summarize the following", "Please write a summary of the above.", "Give me a two-sentence summary of this message",
    "Can you summarise this for me?", "Sum up the main points of the passage below", "Provide a brief summary.", "summarize this in one line",
    "tl;dr", "I need the gist of this", "What's the upshot?", "Boil it down for me",
    "In a nutshell?", "key takeaways pls", "What is this person actually on about?", "I haven't got time to read all that, so just hit the highlights.",
    "Cliff notes version", "Long story short, what happened here?", "My boss only wants the bottom line.", "Quick recap of the below",
    "Catch me up on what it says.", "the big picture, ten words max", "If I remember only one thing from that, what should it be?", "An overview would be lovely"]
  translate_to_spanish: [
    "Translate this into Spanish.", "Translate the following to Spanish", "Please translate the text above into Spanish.", "Write a Spanish translation of this message",
    "Could you translate this from English to Spanish?", "translate to spanish", "Give me the Spanish version of the paragraph below.", "Rewrite this in Latin American Spanish",
    "In Spanish please", "EN > ES", "How would all this go in Spanish?", "My neighbour only reads Spanish and she has to understand this.",
    "en español, por favor", "Same thing, but for a reader in Mexico who has no English.", "Spanish?", "I need it in Castilian for the Madrid office",
    "What would that be in Spanish?", "Put it into Spanish, using usted", "I wish I could send this to my abuela in Spanish.", "spanish version thx",
    "Mind turning this into Spanish for me?", "Say it the way a Colombian would in their own language", "My Spanish is too rusty for this one, so over to you.", "Now for our Spanish-speaking customers"]
  translate_to_german: [
    "Translate this text to German.", "Please translate the following into German", "Translate the above from English into German.", "Provide a German translation",
    "Can you translate this message into German?", "Translate the lines below into formal German", "Write this out in German.", "translate this in german",
    "auf Deutsch bitte", "German, with Sie not du", "How does that come out in German?", "This has to go to Munich in their language.",
    "English to German", "I'd love to have this in German.", "Any chance of a German one?", "Into German it goes",
    "What would a native German speaker write instead of this English?", "need this auf deutsch asap", "My in-laws in Vienna don't speak English, so I want this in words they can read.", "DE version",
    "Do it in German!", "Be my German interpreter for a minute", "Would you render it in German, keeping the names as they are?", "One for the German edition"]
  proofread: [
    "Proofread this.", "Please proofread the following", "Correct the spelling and grammar in the text above.", "Check this message for grammatical errors",
    "Can you fix the mistakes in this paragraph?", "Fix any typos in the text below", "Correct the punctuation and show me what you changed.", "check my spelling and grammar",
    "typos?", "Give this a once-over", "Is my English okay here?", "I need a second pair of eyes on this",
    "Go over that with a fine-tooth comb.", "spellcheck", "Did I get any commas wrong?", "Red pen time",
    "I'd hate to send this with a howler in it.", "Clean it up without changing my voice", "Anything a picky copy editor would flag?", "Typed on my phone, needs tidying",
    "Dot the i's and cross the t's for me.", "grammar pass pls", "I want this error-free before it goes out.", "Spot the slips"]
  make_formal: [
    "Make this more formal.", "Rewrite the following in a formal tone", "Please rewrite the above in professional language.", "Change this message to a formal style",
    "Can you make this sound more professional?", "Convert the text below into formal business English", "Rephrase this formally, without contractions or slang.", "make it formal",
    "Put a suit and tie on this", "more businesslike", "How would a solicitor word that?", "I need this to sound official",
    "Less chatty, please.", "corporate speak version", "Could it be made fit for the board to read?", "Smarten up the wording",
    "This is too casual to go on letterhead as it stands.", "Raise the register a notch", "I'd like to come across as a serious adult here.", "Office-appropriate wording for the following",
    "What's the buttoned-up way of putting all this?", "Dear Sir or Madam style", "Dress it up for a government department.", "It should read like an executive wrote it."]
  make_polite: [
    "Make this more polite.", "Rewrite the following politely", "Please rephrase the message above so that it is courteous.", "Change the tone of this to be friendlier",
    "Could you make this sound less rude?", "Reword the text below in a respectful way", "Write a kinder version of this message.", "make this polite but firm",
    "Take the edge off", "nicer pls", "How do I say this without ruffling feathers?", "I don't want to sound like a jerk here",
    "Tone that down.", "Same message, more tact", "Can you sugar-coat it a little?", "Soften this",
    "I wrote this while fuming and I'd like it not to show.", "Add some manners", "What would a diplomat have written?", "minus the passive aggression",
    "I have to stay on good terms with these people, so smooth it over.", "Kid gloves version", "Gentler, if you can.", "I wish this came across warmer."]
  shorten: [
    "Shorten this.", "Make the following shorter", "Please reduce the above to half its length.", "Cut this text down to 25 words",
    "Can you make this more concise?", "Rewrite the message below using fewer words", "Remove the unnecessary words from this paragraph.", "shorten this without losing the meaning",
    "Trim the fat", "too wordy, fix", "Can it be squeezed into one SMS?", "I need this to fit in a 160-character box",
    "Lose the waffle.", "Tighter", "Which bits of that could I drop?", "Half as long, please",
    "I do go on, so prune it for me.", "Take the scissors to this", "Brevity, please!", "tweet-length version",
    "The form says I'm over the limit and I want to get under it.", "Short and sweet is what I'm after", "Is there a snappier way to put it?", "Whittle it down."]
  sentiment: [
    "What is the sentiment of this text?", "Determine the sentiment of the following", "Say whether the above is positive, negative or neutral.", "Analyze the tone of this message",
    "Rate the sentiment from 1 to 5.", "Identify the emotion expressed in the text below", "Tell me if the writer is satisfied or dissatisfied.", "do a sentiment analysis on this",
    "pos/neg/neutral", "Happy or cross?", "Vibe check", "How annoyed is this person?",
    "I can't tell whether that is sarcastic or sincere.", "Read the mood for me", "Is this a thumbs up or a thumbs down?", "polarity score, -1 to 1",
    "I'd like to know how the author is feeling", "Are they mad at me?", "Take the emotional temperature of this", "How does that come across?",
    "Praise or gripe", "Guess how many stars they'd give.", "Overall feeling, in one word", "Read between the lines and give me their attitude."]
  extract_json: [
    "Extract the key fields as JSON.", "Convert the following into a JSON object", "Extract the names, amounts and reference numbers from the above and return JSON.", "Return the details in this message in JSON format",
    "Can you extract the information in this text as JSON?", "Parse the text below into JSON with the keys who, issue and request", "Output a JSON record of the facts stated here, using null for missing values.", "extract entities to json",
    "JSON please", "as key-value pairs", "I need this machine-readable", "What would that look like as a JSON payload?",
    "Fill in {sender, product, problem} from this.", "jsonify", "Structured data only, no prose.", "Pull out the particulars in a form my script can load",
    "Could I get the who, what and how much as an object?", "Something I can feed to json.loads", "Our API wants fields, so break this into some.", "text -> JSON, snake_case keys",
    "Curly braces and nothing else, thanks.", "I'd like a dict of whatever details are in here", "Can you map it onto a flat schema?", "Turn that into a record for the CRM."]
  extract_dates: [
    "Extract all the dates from this text.", "List the dates mentioned in the following", "Find every date and time in the above.", "Please extract the dates and deadlines",
    "Which dates appear in this message?", "Identify the time expressions in the passage below", "List the dates in this in chronological order.", "extract any dates in ISO format",
    "dates only", "Just the whens", "Any deadlines buried in here?", "I need a timeline out of this",
    "Fish out the days and times.", "every day, month or year it names", "What days does that refer to?", "Pick out anything that looks like a date",
    "I only care about when things happen in it.", "Times and dates, one per line", "Does the writer say when, anywhere?", "Comb through for due dates",
    "I'd like the calendar references on their own.", "YYYY-MM-DD for each one mentioned", "Highlight the bits that say when.", "What's the chronology here?"]
  action_items: [
    "List the action items in this.", "Extract the tasks from the following", "Make a to-do list from the message above.", "Identify the next steps in this text",
    "What actions does this message ask for?", "List everything that needs to be done according to the note below", "Write out the action points and who is responsible for each.", "turn this into a task list",
    "to-dos", "What do they want from me?", "Who owes what to whom here?", "I need a checklist out of this",
    "Is the ball in my court on any of that?", "Just the asks", "Tell me what lands on my plate.", "follow-ups, with owners",
    "Anything in here I have to act on?", "Give me my marching orders from this", "I'd like to see the loose ends as tick boxes.", "next steps pls",
    "Separate the jobs from the chatter.", "Their demands, numbered", "I don't want to miss anything I'm being told to do.", "Homework arising from the below"]
  write_reply: [
    "Write a reply to this.", "Draft a response to the following", "Please write an answer to the message above.", "Compose a short reply to this email",
    "Can you help me respond to this message?", "Write a courteous response to the text below", "Draft a reply that acknowledges each point.", "reply to this for me",
    "What do I say back?", "Get back to them on my behalf", "I need something to send in return", "How should I answer that?",
    "Comeback, please.", "quick acknowledgement for this one", "This landed in my inbox and I'm lost for words, so lend me some.", "Ghostwrite my response",
    "What would you write back if you were me?", "A holding reply to buy us a day", "I owe this person a few lines and would love a draft.", "three possible responses",
    "Let them down gently for me.", "Field this one as our support desk", "Fire something back, nothing fancy.", "Words to post underneath it as the owner"]
  give_title: [
    "Give this a title.", "Suggest a title for the following", "Write a headline for the text above.", "Create a subject line for this message",
    "Can you think of a heading for this paragraph?", "Generate three titles for the passage below", "Please title this in six words or fewer.", "write a short title",
    "headline?", "What should I call this?", "Needs a name", "Something catchy to go on top",
    "I'm stuck for a subject line.", "Slap a header on it", "What would a newspaper print above that?", "title ideas pls",
    "I want a few words in bold that will make people open it.", "Christen this piece", "What goes in the Subject box?", "A one-line caption for the ticket",
    "Clickbait heading, just for fun.", "I'd like a good thread name for this", "It looks bare without a heading, so pick one.", "Working title for the below"]
  classify: [
    "Classify this text.", "Assign a category to the following", "Label the above as a complaint, question, praise or notice.", "Categorize this message by topic",
    "Which category does this belong to?", "Classify the text below as urgent or not urgent", "Choose the best label for this and output only the label.", "tag this with up to three topics",
    "spam or not", "Which bucket?", "What kind of message is this?", "I need to know which department gets this",
    "Pigeonhole that for me.", "Triage", "Where would you file it?", "intent label only",
    "Low, medium or high priority?", "Sort this into billing, technical or other", "I'd like some keywords to index it under.", "Personal vs business",
    "Whose pile does this go on?", "Stick a label on the below", "Tell me the genre, nothing more.", "ticket type + severity"]
  quiz_questions: [
    "Write quiz questions about this text.", "Create three comprehension questions from the following", "Make a multiple-choice quiz based on the above.", "Generate five questions and answers from this passage",
    "Can you write some true or false questions on this?", "Write a short test on the text below", "Please prepare reading questions with an answer key.", "make a quiz from this",
    "Quiz me", "flashcards pls", "What could an examiner ask about that?", "I want to check my class has actually read this",
    "Grill me on it.", "3 MCQs, four options each", "How about a gap-fill exercise from it?", "Pop quiz material",
    "I need a worksheet for my trainees out of this.", "See whether I was paying attention to the below", "Put me through my paces on these lines.", "Q&A pairs",
    "Got any trick questions you could base on this?", "Turn it into a trivia round", "I'd love a few posers to go with it.", "Something to test recall of the details."]
  continue_it: [
    "Continue this text.", "Write the next paragraph of the following", "Please continue the above in the same style.", "Add three more sentences to this",
    "Can you finish writing this message?", "Complete the draft below", "Extend this by about a hundred words.", "continue from where it stops",
    "keep going", "And then?", "Pick up where I left off", "What comes next?",
    "I ran out of steam, so take it from here.", "More in the same vein", "Carry on from that.", "Run with this",
    "I need an ending for it", "How might the rest of it go?", "Over to you for the second half.", "next few lines pls",
    "I wish I knew how to round this off.", "Take the pen and write on", "Don't let it stop there!", "Part two, same voice"]
  fact_check: [
    "Fact-check this.", "Check the following for factual errors", "Verify the claims in the text above.", "Tell me whether the statements in this are accurate",
    "Can you check if this information is correct?", "Identify any false claims in the passage below", "Mark each claim as true, false or unverifiable.", "please fact check this message",
    "true?", "Does that hold water?", "Sanity check on the claims", "Is any of this made up?",
    "I smell a rat, so tell me what doesn't add up.", "Fact or fiction", "I want to know if I can believe this", "How much of it would survive a look at the sources?",
    "legit or nonsense", "Separate the truth from the tall tales.", "Poke holes in the facts here", "Should I take that with a pinch of salt?",
    "Debunk as needed", "I'd rather not repeat this until someone has vetted it.", "Flag anything dubious in the below", "accuracy rating, with reasons"]
  anonymise: [
    "Anonymise this text.", "Remove all personal information from the following", "Redact the names and numbers in the above.", "Replace identifying details with placeholders",
    "Can you anonymize this message?", "Delete any private data from the text below", "Please mask the names, places and account references.", "anonymize this for me",
    "strip PII", "Scrub it so nobody can tell who wrote it", "Can you make that safe to post publicly?", "Names out, please",
    "Black out anything sensitive.", "I need a version that can't be traced to anyone", "Change the names to protect the innocent.", "de-identify",
    "How would it read with the personal bits hidden?", "[REDACTED] wherever needed", "I want to share this without giving away who's involved.", "File the serial numbers off",
    "Could everyone become Person A and Person B?", "GDPR-safe copy of the below", "Nobody should be recognisable once you're done.", "Asterisks over the private stuff."]
  simplify: [
    "Simplify this text.", "Rewrite the following in plain English", "Please explain the above in simpler words.", "Make this easier to read",
    "Can you rewrite this for a ten-year-old?", "Simplify the language of the message below", "Use short sentences and common words to say this.", "rewrite this at a beginner reading level",
    "ELI5", "In layman's terms", "What does that mean in normal-person language?", "Dumb it down for me",
    "No jargon, please.", "This went over my head and I need an easier version", "Can I have it in words of one syllable?", "easy read format",
    "My dad is still learning English and should be able to follow it.", "Spell it out like I'm new here", "It's all Greek to me, so untangle it.", "A2 level pls",
    "How would you put it to a child?", "Minus the big words", "I wish this were less of a slog to understand.", "Break it down Barney-style."]
  count_or_reformat: [
    "Count the words in this text.", "Reformat the following as bullet points", "How many words are in the above?", "Put each sentence on its own line",
    "Convert this to upper case.", "Count the characters in the message below", "Please format this as a numbered list.", "turn this into a markdown table",
    "word count", "Bullets, please", "How long is that, in words?", "I need this in all lowercase",
    "Am I under fifty words?", "wrap at 72 columns", "Break up the wall of text.", "Tot up the sentences for me",
    "Same words, tidier layout.", "ALL CAPS version", "Would it fit in 280 characters as it stands?", "I'd like it wrapped in HTML paragraph tags",
    "How many times does \"the\" turn up?", "chars incl. spaces", "Lay it out so it's easy to skim, without rewording.", "Title Case The Whole Thing."]
texts:
  # airline
  - "My flight to Lisbon on 14 March was cancelled two hours before departure. Nobody at the desk could rebook us, so I bought new seats myself for £412. Please refund me."
  - "hi, my suitcase never came out in denver and the tracker hasnt updated since sunday. where is it?? my work clothes are all in there"
  - "Dear Ms Okonedo, your departure has moved from 07:10 to 09:45. Your seat and meal choice are unchanged. If the new time does not suit you, you may switch flights free of charge until Friday."
  - "Legroom was a joke and the seatback screen froze over the Atlantic. The crew, to be fair, were lovely with our toddler. Two stars."
  - "I booked under my maiden name but my new passport has my married one. Can the ticket be changed, or will a marriage certificate do at check-in? We fly in nine days."
  # hotel
  - "We paid extra for a sea view and spent four nights looking at the bins. Reception promised to move us and never did. I expect the supplement back on my card this week."
  - "Good afternoon, we will be arriving close to midnight on 2 June. Will someone be at the front desk? We also need a cot in the room."
  - "Thank you for staying with us, Mr Varga. Housekeeping found a grey scarf and a phone charger in room 318. Let us know where to post them and we'll cover the cost."
  - "The pool and sauna will be closed from 6 to 10 November for retiling. Guests may use the leisure centre opposite on showing their key card. We apologise for any noise."
  - "Creaky floors, enormous bath, best breakfast of the whole trip. Ask for a room at the back if you're a light sleeper!"
  # car_hire
  - "You have charged me 280 euros for a scratch that was on the bumper when I collected the car. I have time-stamped photos. Reverse the charge or I will dispute it with my card issuer."
  - "I'm 23 and want to rent something small for a weekend in Phoenix. Is there a young driver fee? Do you take debit cards for the deposit?"
  - "Hi Anneke, I've extended your rental until Tuesday at 4 pm. The extra days come to $96 including cover. Please bring it back with a full tank."
  - "Queued ninety minutes at the airport counter only to hear they'd run out of automatics. Then came the hard sell on insurance. Never again."
  - "Day 3. Picked up the little hatchback and stalled it twice before leaving the lot. Must ask tomorrow whether we're allowed to take it on the ferry."
  # rail_and_coach
  - "The 17:32 to Leeds arrived 74 minutes late and I missed the last connection. A taxi home cost me £38. How do I claim for both?"
  - "Buses replace trains between the junction and the coast this Saturday and Sunday. Allow an extra 40 minutes. Bicycles cannot be carried."
  - "Your driver pulled away early while I was standing at the stop waving my ticket! I had to wait three hours in the cold for the next coach. I want an explanation."
  - "I'm sorry you received a penalty fare. As you've now shown us a valid railcard, we have cancelled it on this occasion. No further payment is due."
  - "Took the sleeper north last night and barely slept, but woke up to deer on the moor. Tea came in a paper cup at seven. Would do it again tomorrow."
  # dining_out
  - "I told our server twice about my sesame allergy and the salad still came covered in seeds. Luckily I noticed. Please have the manager call me today."
  - "Hello! Could you fit in eleven of us next Thursday around 7:30? Two are vegan and one uses a wheelchair. Is it okay if we bring a birthday cake?"
  - "omg the dumplings. tiny place, cash only, line round the block and worth every minute. skip dessert tho"
  - "From 1 October a discretionary 12.5% service charge will be added to tables of six or more. All of it goes to our staff. Tables are held for fifteen minutes."
  - "Just checked last night's bill and we were charged for two bottles of Rioja. We only had one. Could you put the difference back?"
  # tickets
  - "I sat in your online queue for two hours and the page crashed at payment. The money has left my account but there are no tickets in the app. Do I have seats or not?"
  - "Tonight's performance has been postponed to 19 April owing to illness in the company. Existing tickets remain valid. Refunds can be requested from the box office until the end of the month."
  - "Hey Dario, I've got a spare for the cup match, block F, face value. Want it? Tell me by tonight or it goes on resale."
  - "Nothing on the seating plan said restricted view. I watched a pillar for the whole first act. Kindly exchange these for another evening."
  - "Thanks for getting in touch! Barcodes only appear 48 hours before doors open, so there's nothing wrong with your order. Screenshots won't scan at the gate."
  # cinema_and_tv
  - "The first hour is a tense, beautifully shot thriller. Then the twin brother turns up and the plot falls off a cliff. Wait for streaming."
  - "Why has season three vanished when I was halfway through it? That show is the only reason I subscribe. Bring it back or cancel my plan."
  - "The sound in screen 4 cut out repeatedly during Saturday's matinee. My kids missed the ending. Can we have vouchers for another showing?"
  - "Film club meets on Wednesday at eight for a night of silent comedies. Marguerite is bringing the projector. Someone please volunteer for chairs."
  - "Stayed up till two finishing that detective series. I was so sure it was the vicar. Now I've no idea what to watch next."
  # music
  - "Their fourth album trades the fuzzy guitars for synths and mostly gets away with it. The closing track is the best thing they've recorded. Shame about the muddy drums."
  - "I played piano as a child and would like to start again at 52. Do you take adult pupils? I can still read treble clef, but bass is a mystery."
  - "Choir rehearsal moves to 6:45 this week. Altos, please look at bars 32 to 60 beforehand. Bring a pencil and your black folder."
  - "All my playlists disappeared after the update. That's eight years of collecting songs. Restore them, please, I'm begging."
  - "Finally got a clean F barre chord today. Fingertips are shredded. Next goal is changing to it without stopping the whole song."
  # bank
  - "There are three payments on my statement that I did not make, totalling $217.40. My card has never left my wallet. Block it and send me a new one."
  - "We are writing to tell you that the rate on your Easy Saver will fall from 3.9% to 3.4% AER on 1 February. You do not need to do anything. You may close the account without penalty."
  - "I sent money to my sister in Nairobi last Monday and she still has not received. The app is showing completed. Kindly trace the transfer and revert."
  - "I understand how frustrating that is, Tobias. I've waived the overdraft fee as a goodwill gesture, and you should see it within two working days. Is there anything else I can help with?"
  - "Twenty-six years a customer and now you shut the only branch in town. I do not own a smartphone. How exactly am I meant to pay in a cheque?"
  # insurance
  - "I submitted claim HC-55190 for storm damage seven weeks ago. No assessor has visited and nobody returns my calls. When will I get a decision?"
  - "Having reviewed the evidence, we regret that the loss falls under the wear and tear exclusion in section 4(b). Accordingly, no indemnity is payable. You may appeal in writing within 28 days."
  - "My renewal has jumped from 480 to 790 with no claims and no points. What on earth changed? Match last year's price or I'm off."
  - "Broke my ankle abroad and was dreading the paperwork. They paid the clinic directly and I only had the excess to find. Can't fault them."
  - "Our daughter leaves for university in September. Does our contents policy cover her laptop in halls? If not, please quote for adding it."
  # tax
  - "I have received a late filing penalty although I submitted my return on 27 January. The confirmation receipt is attached. Please cancel the fine."
  - "Hi Renske, your return is nearly ready. I still need the mileage log and the dividend statements. Send them by the 10th and I'll file that week."
  - "made about 6k selling prints online this year on top of my day job. do i have to declare that? i kept basically no receipts"
  - "Our records indicate an underpayment for the preceding tax year. The balance will be collected through an adjustment to your code. Interest accrues on amounts outstanding after the due date."
  - "Spent all Sunday on the floor with a shoebox of invoices. Turns out I've never claimed the home office deduction. Next year I'm doing the VAT quarterly and on time, I swear."
  # payroll_and_hr
  - "My May payslip is missing 14 hours of overtime that my supervisor signed off. This is the second month running. Can it be paid before the next run?"
  - "Reminder to all staff: no more than five days of annual leave may be carried over. Requests must be approved by 15 December. Speak to your line manager if you have a large balance."
  - "Dear Hollis, my partner and I are expecting a baby in August. How much parental leave am I entitled to, and can I split it? I'd prefer the team not to know yet."
  - "Thanks for flagging this. Your pension contribution was deducted twice because of a processing error. The correction will show on Friday's payslip."
  - "Appraisal today. Got 'exceeds expectations' and a raise of one and a half percent, which doesn't feel like exceeding anything. Smiled and signed."
  # shop_orders
  - "I ordered a blue raincoat in medium and received a pair of size 12 wellingtons. The order number is 7741-208. Send the right item and a prepaid return label."
  - "TRACKING SAYS DELIVERED BUT THERE IS NOTHING HERE. THE PHOTO ISNT EVEN MY DOOR. I WANT MY MONEY BACK"
  - "Good news, your parcel is on its way! One item, the linen tablecloth, is out of stock and will follow separately. You won't be charged for it until it ships."
  - "Looks smart on the counter, but the lid snapped after three weeks. The seller offered 10% off another one. Why would I want another one?"
  - "I was given a jumper from your shop for Christmas and have no receipt. Could I swap it for a larger size? The tags are still on."
  # telecom
  - "My broadband drops every evening at about eight. I pay for 500 Mb and get twelve on a good day. Send an engineer or let me out of the contract."
  - "Why is there a $143 roaming charge on my bill? I never left the country, I just live near the border. Take it off, please."
  - "Your number transfer is scheduled for tomorrow. When the old SIM loses signal, insert the new one and restart your phone. Texts may be delayed for a few hours."
  - "We're upgrading a mast in your area overnight on 22 July. Calls and mobile data may be interrupted between 1 am and 5 am."
  - "Switched to the cheap SIM-only plan in spring. Coverage is great in town and nonexistent at my mum's. For nine quid a month I'll live."
  # it_helpdesk
  - "I'm locked out of my account again and the reset link goes to the mailbox I can't open. I have a client presentation at eleven. Can someone ring me on extension 4402?"
  - "All laptops will restart at 18:00 on Thursday to install security patches. Save your work and leave the machine plugged in. IT will never ask for your password."
  - "third floor printer says paper jam but theres no paper in it anywhere. tried off and on. pls send somebody"
  - "Hi Wanjiru, I've reissued your VPN certificate. Could you sign out, sign back in and tell me if the error persists? This ticket closes automatically after three days."
  - "We have a new starter on Monday and nothing has been set up. She needs a laptop, a headset and access to the finance drive. I raised this a fortnight ago."
  # programming
  - "Since upgrading to 3.2 the client throws a TypeError whenever the config file is empty. It worked fine on 3.1. Is this intentional? Happy to open a PR."
  - "Nice work overall, but this function swallows every exception and returns None. Please catch only the timeout and add a test for it. Also, tmp2 is not a name."
  - "This release drops support for Python 3.8 and removes the deprecated sync API. Startup is about a third faster. See docs.example.com for migration steps."
  - "Lost the whole afternoon to a race condition. It vanished every time I added a print statement. Fix was one missing await."
  - "Your SDK docs show a method that doesn't exist in the package. How am I supposed to paginate results? Give me an example that actually compiles."
  # databases
  - "The nightly orders query has gone from two seconds to eleven minutes. The plan shows a sequential scan even though customer_id is indexed. Could one of the DBAs take a look?"
  - "At 02:14 UTC the primary ran out of disk and stopped accepting writes. Failover to the replica took nine minutes. No committed transactions were lost."
  - "I ran a DELETE without a WHERE on staging. At least I think it was staging. Do we have last night's backup?"
  - "Hello, your Postgres instance has reached its limit of 100 connections, most of them idle. We suggest putting a pooler in front of it before moving to a larger plan."
  - "Schema freeze begins on 3 May. Osric will write the migration that splits the address table, and Lin will check the foreign keys. Nobody else touches prod."
  # spreadsheets
  - "Whoever sorted column C on its own has scrambled the entire budget sheet. I've restored Tuesday's version. Please re-enter your figures and leave the yellow cells alone."
  - "My VLOOKUP gives #N/A for half the rows even though I can see the codes are there. Could it be trailing spaces? The report is due at five."
  - "I bought your invoice template and the totals don't update on my Mac. The macros seem to be disabled. Fix it or refund the twelve dollars."
  - "Attached is the Q3 workbook with a new pivot table by region. Raw data lives on the second tab. Hit Refresh All before you print."
  - "Learned conditional formatting today and have gone a bit mad. The holiday tracker now looks like a bag of sweets."
  # doctor
  - "I've had a dry cough for three weeks and it's worse at night. No fever, but I get breathless on the stairs. Could I have an appointment this week?"
  - "Your blood results show mildly low ferritin and are otherwise normal. Dr Ellery would like to repeat the test in eight weeks. Please book with reception."
  - "My repeat prescription has not reached the pharmacy and I have two tablets left. I was on hold for 50 minutes this morning. Please sort this out today."
  - "Flu clinics run every Saturday in October from nine until noon. Patients over 65 need not book. Wear short sleeves and stay at home if you feel unwell."
  - "Migraine again, started about 3 pm with the zigzag lights. Had skipped lunch and slept badly. That's four this month."
  # fitness
  - "I cancelled my gym membership in person in January and you're still taking £35 a month. Stop the direct debit and return the three payments."
  - "Ran 10k without walking for the first time! Left knee grumbled on the downhill. Rest tomorrow, intervals Thursday."
  - "Great session today, Femi. Next week we'll add five kilos to the squat and keep the deadlift where it is. Try to get two easy walks in before then."
  - "Is the 6 am spin class ok for a total beginner? I haven't exercised in years. Do I need special shoes?"
  - "Plenty of racks and the showers are clean. After five, though, it's a zoo, and nobody puts the dumbbells back."
  # cooking
  - "I followed your lemon cake recipe to the letter and it sank in the middle. Is 2 tablespoons of baking powder a misprint? What a waste of six eggs."
  - "Swapped the cream for coconut milk and doubled the garlic. Even my fussy teenager had seconds. Going in the regular rotation."
  - "Darling, the stew is in the fridge. Give it forty minutes at 160 and put the dumplings on halfway through. Don't forget to take the lid off."
  - "Fourth sourdough attempt, fourth brick. The starter smells like nail varnish. Someone at work claims a metal spoon kills the yeast."
  - "Thanks for your comment! You can freeze the curry for up to three months, although the potatoes go a little grainy. Add the coriander after reheating."
  # gardening
  - "The bare-root roses you sent in November have not produced a single leaf. I soaked and planted them exactly as instructed. Will you replace them under your guarantee?"
  - "Sowed broad beans and two rows of carrots on 8 April. Slugs have had every last lettuce. Frost forecast, so fleece the dahlias."
  - "Plot holders are reminded that hosepipes are banned until further notice. Overgrown allotments will be inspected on the 20th. Compost goes in the left-hand bay only."
  - "my tomato leaves are curling and going yellow from the bottom up. i water every day, is that too much? theyre in pots on a south facing balcony"
  - "From your photo this looks like box caterpillar rather than blight. Pick off what you can and check the hedge weekly. It should green up again by summer."
  # pets
  - "Our beagle has been scratching his ears and shaking his head since the weekend. There's a bit of a smell too. Should we bring him in, or is there something we can try at home?"
  - "Missing since Tuesday: Pickle, a small tabby with one white paw. She is microchipped and very shy. Please check your sheds and garages."
  - "I asked for a light trim and you shaved my spaniel to the skin. She shook all the way home. I am not paying for this."
  - "Clover came through her dental well and is already nibbling hay. Give the pain relief once daily for five days. Ring us straight away if she stops eating."
  - "Puppy slept through the night at last. Celebrated by eating a sock. Vet says watch and wait."
  # car_repair
  - "You replaced my brake pads last week and the grinding is worse than before. I paid $340 for that job. When can you look at it, at no charge?"
  - "Hi, it's Gethin at the garage. She's failed on a rear spring and a bald tyre, and the clutch is on its way out. About £260 for the first two, shall I go ahead?"
  - "Engine light came on and the car judders at idle. It's a 2014 diesel with 130k on it. Is it safe to drive to you or should I get it towed?"
  - "Another shop told me I needed a new transmission. These guys found a loose sensor wire and charged me for half an hour. Customer for life."
  - "Wouldn't start again this morning, just clicks. Battery's only a year old so maybe the alternator. Got the bus."
  # home_repair
  - "The tap your plumber fitted on Monday has been dripping into the cupboard ever since. The shelf has swollen. Come back and put it right before I settle the invoice."
  - "Further to my visit, I can replace the cracked tiles and reseal the chimney flashing for £680. Scaffolding is extra. This quote stands for thirty days."
  - "Every time we run the kettle and the toaster together the breaker trips. The house was last rewired in the seventies. What would you charge to come and check?"
  - "Stripped the hall wallpaper and half the plaster came with it. So much for a weekend job. Need filler, dust sheets and a better attitude."
  - "Turned up on time, rehung three doors and swept up afterwards. Not the cheapest, but nothing sticks any more."
  # renting_a_home
  - "I moved out on 31 August and left the flat spotless. Six weeks on, I still haven't seen my deposit. Return it in full within ten days."
  - "Dear tenant, the monthly rent will rise to $1,575 when your lease renews on March 1. Please let the office know by January 15 whether you intend to stay."
  - "Hi, is the one-bed near the park still available? I work full time and have an elderly cat. Are bills included, and could I view on Saturday?"
  - "This is my third email about the mould in our bedroom. Opening a window, as you suggested, has done nothing. If the landlord won't act I shall contact the council."
  - "Saw four apartments today. The only affordable one had a shower in the kitchen. The agent called it characterful."
  # law
  - "Unless the outstanding sum is received within fourteen days, our client will commence proceedings without further notice. Costs and statutory interest will be sought. You may wish to obtain independent advice."
  - "My father died without a will and my stepbrother has already started selling his things. Is he allowed to do that? How much is a first consultation?"
  - "You are summoned for jury service beginning 9 September. Complete and return the enclosed form within seven days. Failure to attend may result in a fine."
  - "Your firm quoted a fixed fee and has now billed me for every phone call. I never agreed to hourly rates. Send me an itemised statement and your complaints procedure."
  # school_maths
  - "Dear Mr Abiodun, Tilly was in tears over the fractions homework. Why do you flip the second one when dividing? I couldn't explain it and I don't want to teach her wrong."
  - "Year 9 will sit their algebra test on Friday. It covers expanding brackets and simultaneous equations. Calculators are not permitted."
  - "i got x = 4 and the website marked it wrong, but 3 times 4 plus 2 IS 14. can you check question 7 and give me the point back"
  - "Rohan has a secure grasp of angles and area. He loses marks by not showing his working. Ten minutes of times tables a day would help."
  # science
  - "We heated 50 ml of salt water and recorded the temperature every thirty seconds. It boiled at 102 degrees, slightly above the control. Our thermometer may have been touching the beaker."
  - "Forwarding this because everyone should know! Humans only use ten percent of their brains, and lightning never strikes the same place twice. Scientists have confirmed it."
  - "Professor, I didn't follow the part about entropy today. If disorder always increases, how do crystals form? Could I come to office hours?"
  - "Clear sky at last, so I took the telescope out at eleven. Saw four of Jupiter's moons in a neat line. Odd to think that light left them forty minutes earlier."
  # history
  - "The label in your Roman gallery says Hadrian's Wall was begun in AD 212. Surely that should be 122? Please have it corrected."
  - "Our guide brought the siege to life and clearly knew every stone of the castle. She told us people in the Middle Ages thought the world was flat, which I doubt. Still a grand afternoon."
  - "I am researching my great-grandfather, who I believe served on the Somme in 1916. Does your archive hold the battalion diaries? I can visit any weekday."
  - "Your essay describes the storming of the Bastille well but says little about why it happened. Bring in the bread prices and the royal debt. Resubmit by Monday."
  # language_learning
  - "I am study English since two years but I still confuse with present perfect. When I must say I have gone and when I went? Sorry for my mistakes."
  - "Your app wiped my 412-day Japanese streak even though I did the lesson. I pay for premium. Put it back!"
  - "Ordered lunch entirely in Italian and the waiter didn't switch to English. Small victory. The subjunctive can wait."
  - "Intermediate French resumes on 12 January in room 6. Please revise the past tenses and prepare a two-minute talk about your holidays."
  # writing_help
  - "Thank you for sending us your story. The voice is strong, but the opening pages are all backstory and we felt the ending was rushed. We'd be glad to see a revision."
  - "I'm best man in three weeks and all I have is one anecdote I can't tell in front of his nan. How long should the speech be? Do you edit this sort of thing?"
  - "Wrote 900 words and deleted 700. The narrator still sounds like me in a hat. Maybe chapter two is really chapter one."
  - "I paid for a full edit of my thesis and got it back with six commas moved. The references weren't touched. Please do the work properly or halve the bill."
  # job_search
  - "Thank you for your interest in the analyst position. After careful consideration we have decided to proceed with other candidates. We will keep your CV on file for six months."
  - "Hi Marisol, I interviewed for the warehouse supervisor role on the 4th and haven't heard anything. Is there any update? I have another offer that expires Friday."
  - "I am a retail manager with nine years of experience and a record of cutting staff turnover. I am now looking to move into operations. I would welcome the chance to discuss your vacancy."
  - "Application forty-one sent. One recruiter rang, got my name wrong and wouldn't say the salary. Redoing the cover letter tomorrow."
  # calendar
  - "Sorry, something's come up and I can't do Tuesday at 2. Would Wednesday morning or Thursday after 3 work? Send a new invite for whichever suits."
  - "The weekly planning meeting moves to Mondays at 09:30 from 7 October. Please delete the old series from your diaries. There is no meeting on the bank holiday."
  - "Since the clocks changed, every appointment in my calendar shows an hour late. I've already missed two. How do I make it sync properly?"
  - "Busy week: school play Mon 6pm, lunch with Ines Wed, swimming pickup Fri. Somehow double-booked Saturday. Move one of them!!"
  # smart_home
  - "Your thermostat turned the heating up to 28 at three in the morning. The app says the device is offline, yet it clearly has a mind of its own. How do I stop it?"
  - "Cloud support for first-generation hubs ends on 30 June. After that date, voice control and remote access will stop working. Local schedules are unaffected."
  - "The video doorbell alerts me to every passing leaf but missed the actual courier. Battery lasts nine days, not six months. Easy to install, I'll give it that."
  - "Sorry to hear the bulbs won't pair! They only work on 2.4 GHz Wi-Fi. Switch them off and on five times until they blink, then try adding them again."
  # games
  - "My account was banned for cheating and I have never used a mod in my life. I've put 600 hours into that character. Have a human review it and unban me."
  - "Patch 1.8 reduces shotgun damage and fixes the bug that let players fall through the bridge. Ranked queues reopen at noon. Older saves will convert automatically."
  - "gorgeous world, brilliant combat, worst inventory screen ever made. crashed twice on the final boss lol. get it on sale"
  - "Board games at ours on Sunday from four. Does anyone remember whether you can trade on someone else's turn? Bring snacks, and Kasimir, bring back my dice."
