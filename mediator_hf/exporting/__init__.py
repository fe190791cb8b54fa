"""Write a merged model in forms that other tools read."""
