# Model-written and model-labelled.
# New wordings of the requests in skills.train. Each of a skill's frames is filled with each filler.
antonym: {frames: ["{} is the contrary of which word?", "I need the opposite for {}", "flip the meaning of {}", "If it isn't {}, what is it?"], fillers: [generous, noisy, arrival]}
synonym: {frames: ["How else could I say {}?", "I need an equivalent term for {}", "{} means much the same as what?", "swap {} for a similar word"], fillers: [generous, noisy, arrival]}
english_french: {frames: ["Put {} into French", "{} en français?", "I need the French for {}", "A Parisian would call {} what?"], fillers: [window, slowly, harvest]}
english_german: {frames: ["Put {} into German", "{} auf Deutsch?", "I need the German for {}", "A Berliner would call {} what?"], fillers: [window, slowly, harvest]}
country_capital: {frames: ["Which city is the seat of government of {}?", "{} is governed from where?", "I forget {}'s capital city", "chief city of {}"], fillers: [Peru, Latvia, Nepal]}
country_currency: {frames: ["What do people pay with in {}?", "{} uses which coins and notes?", "I forget {}'s monetary unit", "legal tender in {}"], fillers: [Peru, Latvia, Nepal]}
landmark_country: {frames: ["{} lies in which nation?", "Which country would I visit to see {}?", "locate {} for me", "In what land do you find {}?"], fillers: [Lake Bled, Mount Kosciuszko, Tara River]}
person_sport: {frames: ["{} competes in which game?", "What kind of athlete is {}?", "I forget what {} plays", "{} is a star of which sport?"], fillers: [Andy Murray, Luis Figo, Kobe Bryant]}
person_occupation: {frames: ["{} works as what?", "What was the career of {}?", "I forget {}'s line of work", "How did {} earn money?"], fillers: [Ada Negri, Tom Baker, Hans Holt]}
product_company: {frames: ["Which firm is behind {}?", "{} is a product of whom?", "I forget who developed {}", "manufacturer of {}"], fillers: [Photoshop, Game Boy, iPod Nano]}
present_past: {frames: ["Today I {}, so yesterday I what?", "Turn {} into its preterite", "I need {} in the simple past", "{}, but it already happened"], fillers: [carry, swim, decide]}
singular_plural: {frames: ["One {}, two what?", "Pluralise {}", "What do you call several of a {}?", "make {} plural"], fillers: [knife, pillow, berry]}
next_item: {frames: ["{} is followed by what?", "Go one step on from {}", "next in the sequence: {}", "Which one succeeds {}?"], fillers: [March, seven, Friday]}
prev_item: {frames: ["{} is preceded by what?", "Go one step back from {}", "previous in the sequence: {}", "Which one is just prior to {}?"], fillers: [March, seven, Friday]}
capitalize: {frames: ["Rewrite {} so that it starts in upper case", "capitalise {}", "Spell {} as if it began a sentence", "{}, capitalized?"], fillers: [lantern, giraffe, humble]}
capitalize_first_letter: {frames: ["{} begins with which letter?", "initial of {}", "Which character opens the word {}?", "Just the starting letter of {}"], fillers: [lantern, giraffe, humble]}
sentiment: {frames: ["Thumbs up or down? {}", "{} Is that praise or a complaint?", "How does the writer feel: {}", "Rate the tone. {}"], fillers: [A tedious and muddled thriller., The cast is wonderful., It never finds its feet.]}
choose_first_of: {frames: ["Which of {} comes first?", "Out of {}, tell me the opening one", "{}. Keep only the leftmost.", "Which word begins this list: {}"], fillers: ["ladder, brave, swim", "gecko, under, polite", "gather, teal, spoon"]}
choose_last_of: {frames: ["Which of {} comes last?", "Out of {}, tell me the closing one", "{}. Keep only the rightmost.", "Which word ends this list: {}"], fillers: ["ladder, brave, swim", "gecko, under, polite", "gather, teal, spoon"]}
choose_middle_of: {frames: ["Which of {} comes second?", "Out of {}, tell me the central one", "{}. Keep only the one in between.", "Which word is midway through this list: {}"], fillers: ["ladder, brave, swim", "gecko, under, polite", "gather, teal, spoon"]}
animal_v_object: {frames: ["Which of {} is an animal?", "Out of {}, tell me the living thing", "{}. Keep only the beast.", "Which word in this list names a species: {}"], fillers: ["ladder, gecko, spoon", "heron, kettle, scarf", "pencil, drum, badger"]}
color_v_animal: {frames: ["Which of {} is a colour?", "Out of {}, tell me the hue", "{}. Keep only the shade.", "Which word in this list names a color: {}"], fillers: ["teal, gecko, heron", "badger, purple, crab", "llama, toad, beige"]}
verb_v_adjective: {frames: ["Which of {} is a verb?", "Out of {}, tell me the doing word", "{}. Keep only the verb.", "Which word in this list is an action: {}"], fillers: ["brave, swim, polite", "gather, shiny, humble", "eager, narrow, whisper"]}
adjective_v_verb: {frames: ["Which of {} is an adjective?", "Out of {}, tell me the descriptive word", "{}. Keep only the adjective.", "Which word in this list is a quality: {}"], fillers: ["brave, swim, gather", "whisper, shiny, climb", "borrow, sing, narrow"]}
