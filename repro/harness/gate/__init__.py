"""Did my change cost AP or AR?"""
